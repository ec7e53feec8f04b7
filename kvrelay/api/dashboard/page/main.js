// Polls the gateway, and hands each snapshot to the parts of the page.

import { showLinks, showWorkers } from "./cluster.js";
import { byId, element, update } from "./dom.js";
import { KeyForm } from "./key_form.js";
import { showLatency } from "./latency.js";
import { Poller } from "./poller.js";
import { PromptBox } from "./prompt_box.js";
import { RequestList } from "./requests.js";
import { Refusal, Server } from "./server.js";

const EVERY_MS = 1000;
const WHILE_SENDING_MS = 200;
const MOST_NOTICES = 4;

const main = document.querySelector("main");
const server = new Server();
const poller = new Poller(refresh);
const requests = new RequestList();
const promptBox = new PromptBox(server, { onSend: () => pause(false), onChange: () => poller.now() });
const keyForm = new KeyForm(server, () => {
  keyChanges += 1;
  forgetCaller();
  pause(false);
});
let keyChanges = 0;
let health = "connecting";

byId("pause").addEventListener("click", () => pause(!poller.paused));
poller.now();

async function refresh() {
  const changesBefore = keyChanges;
  const answer = await server.snapshot([...promptBox.followed, ...requests.followed]).catch((error) => error);
  if (keyChanges !== changesBefore || poller.paused) return null;
  if (answer.status === 401) return askForKey();
  if (answer instanceof Error) showUnreachable(answer);
  else show(answer);
  return promptBox.sending ? WHILE_SENDING_MS : EVERY_MS;
}

function show(snapshot) {
  const { cluster, caller, serving } = snapshot;
  // A server with no tenant keys treats an unknown key as no key.
  if (server.hasKey && caller.tenant === "anonymous" && !caller.sees_cluster) keyForm.refused();
  const readOnly = caller.sees_cluster && !caller.is_operator;
  main.hidden = false;
  main.classList.remove("stale");
  document.title = `${cluster.model} · kvrelay`;
  update(byId("model"), cluster.model);
  update(byId("caller"), caller.is_operator ? "all tenants" : readOnly ? "read-only" : `tenant ${caller.tenant}`);
  for (const id of ["workers-card", "links-card"]) byId(id).hidden = !caller.sees_cluster;
  byId("cluster-withheld").hidden = caller.sees_cluster;
  byId("prompt-card").hidden = readOnly;
  if (serving) showHealth(cluster.ready ? "ready" : "degraded", cluster.missing);
  else showHealth(caller.sees_cluster && !cluster.workers.length ? "starting" : "unavailable", cluster.missing);
  showLatency(snapshot);
  showWorkers(cluster);
  showLinks(cluster);
  promptBox.show(snapshot);
  requests.show(snapshot.requests, caller.sees_cluster);
}

function showUnreachable(error) {
  const verb = error.status < 500 ? "refused" : "failed";
  const problem = error instanceof Refusal ? `The gateway ${verb}: ${error.message}` : "The gateway does not answer";
  main.classList.add("stale");
  showHealth("unreachable", [`${problem}. The page keeps trying, and shows what it last saw.`]);
}

function askForKey() {
  forgetCaller();
  showHealth("locked", []);
  keyForm.refused();
  return null;
}

function showHealth(state, notices) {
  const more = notices.length - MOST_NOTICES;
  const lines = [...notices.slice(0, MOST_NOTICES), ...(more > 0 ? [`and ${more} more`] : [])];
  health = state;
  drawHealth();
  const notice = element("div", { class: "notice" }, lines.map((line) => element("p", {}, line)));
  update(byId("notices"), lines.length > 0 && notice);
}

/** A paused page shows "paused" in place of "ready", which may be stale. A problem stays in view. */
function drawHealth() {
  const state = poller.paused && health === "ready" ? "paused" : health;
  byId("health").className = `state ${state}`;
  update(byId("health"), state, poller.paused && state !== "paused" && ", paused");
}

function forgetCaller() {
  main.hidden = true;
  requests.clear();
  promptBox.forget();
  for (const id of ["caller", "latency"]) update(byId(id));
}

function pause(paused) {
  poller.paused = paused;
  update(byId("pause"), paused ? "Resume" : "Pause");
  drawHealth();
}
