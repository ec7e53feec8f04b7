// The Python bindings of linear layers, norms and mixtures of experts. module.cpp includes this file.
#pragma once

#define ADAPTERS_FORMAT "(ll)"
#define ADAPTERS_FIELDS(a) &a.first, &a.count
#define ROUTER_FORMAT "(" LINEAR_FORMAT "llllllllf)"
#define ROUTER_FIELDS(r) \
  LINEAR_FIELDS(r.logits), &r.choice_bias, &r.experts, &r.sigmoid, &r.active, &r.groups, &r.active_groups, \
      &r.scores_per_group, &r.normalized, &r.scale
#define MOE_FORMAT "(" NORM_FORMAT ROUTER_FORMAT "llll)"
#define MOE_FIELDS(c) NORM_FIELDS(c.norm), ROUTER_FIELDS(c.router), &c.held.first, &c.held.last, &c.experts, &c.shared

// An adapter does not know its layers, so they first meet here. If they do not fit, this sets a Python error.
bool check_adapters(const LinearCall& call, Adapters adapters) {
  for (const AdapterRows& adapter : adapters) {
    for (long i = 0; i < adapter.row_count; ++i)
      if (adapter.rows[i] < 0 || adapter.rows[i] >= call.rows)
        return PyErr_Format(PyExc_IndexError, "an adapter's row %d is not among the batch's %ld", adapter.rows[i],
                            call.rows);
    const Part own = adapter.updates_at(call.site);
    for (const LowRank* update = adapter.updates + own.first; update != adapter.updates + own.last; ++update)
      if (update->inputs != call.inputs || update->first_output + update->outputs > call.weight_rows())
        return PyErr_Format(PyExc_ValueError,
                            "an update from %ld inputs to outputs %ld to %ld does not fit site %ld, which has %ld "
                            "inputs and %ld outputs",
                            update->inputs, update->first_output, update->first_output + update->outputs - 1,
                            call.site, call.inputs, call.weight_rows());
  }
  return true;
}

// In the team's common buffer, the adapters' updates follow the bytes that the layer itself uses.
long updates_offset(const KernelSet& kernels, const LinearCall& call) {
  return round_up(kernels.common_bytes(call), 64);
}

long linear_common_bytes(const KernelSet& kernels, const LinearCall& call, Adapters adapters) {
  return updates_offset(kernels, call) + (adapters.count && call.site >= 0 ? kernels.update_bytes(call) : 0);
}

void run_linear(const KernelSet& kernels, LinearCall call, Adapters adapters, Team& team) {
  if (adapters.count)
    call.updates = kernels.compute_updates(call, adapters, (char*)team.common() + updates_offset(kernels, call), team);
  kernels.linear(call, team);
}

PyObject* linear(PyObject*, PyObject* args) {
  LinearCall c;
  Adapters adapters;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT LINEAR_FORMAT ADAPTERS_FORMAT "llll", TARGET_FIELDS(target),
                        LINEAR_FIELDS(c), ADAPTERS_FIELDS(adapters), &c.x, &c.residual, &c.y, &c.rows) ||
      !check_adapters(c, adapters))
    return nullptr;
  return run_in_team(target, linear_common_bytes(target.kernels(), c, adapters),
                     [&](Team& team) { run_linear(target.kernels(), c, adapters, team); });
}

PyObject* norm(PyObject*, PyObject* args) {
  NormCall c;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT NORM_FORMAT "lllll", TARGET_FIELDS(target), NORM_FIELDS(c.norm), &c.width,
                        &c.x, &c.residual, &c.y, &c.rows))
    return nullptr;
  return run_in_team(target, 0, [&](Team& team) { target.kernels().norm(c, team); });
}

// Returns the bytes of an Expert. A layer has too many of them to parse their fields in each call.
PyObject* expert(PyObject*, PyObject* args) {
  Expert e{};
  if (!PyArg_ParseTuple(args, LINEAR_FORMAT LINEAR_FORMAT, LINEAR_FIELDS(e.up), LINEAR_FIELDS(e.down))) return nullptr;
  return PyBytes_FromStringAndSize((const char*)&e, sizeof e);
}

PyObject* moe(PyObject*, PyObject* args) {
  MoeCall c;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT MOE_FORMAT "llll", TARGET_FIELDS(target), MOE_FIELDS(c), &c.x, &c.residual,
                        &c.y, &c.rows))
    return nullptr;
  return run_in_team(target, moe_common_bytes(target.moe_kernels(), c),
                     [&](Team& team) { run_moe(target.moe_kernels(), c, team); });
}
