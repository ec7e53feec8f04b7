// Builds and updates the page. A string only ever becomes a text node or an attribute's value.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(made.style, value); // The CSP forbids the style attribute.
    else if (value) made.setAttribute(name, value);
  }
  made.append(...present(children));
  return made;
}

export function table(headings, rows) {
  const head = element("tr", {}, headings.map((heading) => element("th", { scope: "col" }, heading)));
  // A narrow window has no room for columns, so the style sheet puts each cell's heading beside it.
  for (const { cells } of rows) headings.forEach((heading, column) => (cells[column].dataset.heading = heading));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, rows));
}

export function row(key, cells) {
  return element("tr", { "data-key": key }, cells.map((cell) => element("td", {}, cell)));
}

/**
 * Makes these the parent's children by changing only what differs, so that focus, selection and open rows survive.
 * Children are matched by `data-key`, or else by position. A node that is already a child is left as it is.
 */
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = new Map(keyed([...parent.childNodes]));
  const nodes = keyed(wanted).map(([key, node]) => (old.has(key) ? patched(old.get(key), node) : node));
  const kept = new Set(nodes);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patched(old, fresh) {
  if (old === fresh || old.nodeName !== fresh.nodeName) return fresh;
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  update(old, [...fresh.childNodes]);
  return old;
}

function keyed(nodes) {
  let place = 0;
  return nodes.map((node) => [node.dataset?.key ?? place++, node]);
}

function present(children) {
  return children.flat(Infinity).filter((child) => ![null, undefined, false, ""].includes(child));
}
