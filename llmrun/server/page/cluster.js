// Draws one model's entry in /status: its figures, where its blocks sit, and what each device holds.

import { byId, element, setChildren, setText } from "./dom.js";

// Each name is both a label and a class in style.css.
const MEMORY_FIELDS = { weights: "weights_bytes", KV: "kv_bytes", compute: "compute_bytes", projector: "projector_bytes" };
const COLOUR_COUNT = 6; // of the classes colour-N in style.css
const EMPTY_STATES = ["unloaded", "waiting", "stopped"];
const MIB = 2 ** 20;
const GIB = 2 ** 30;

export function formatSize(bytes) {
  return bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

/** Draws a model. `busyShare` gives the share of its time that the worker of a name spends on it. */
export function drawCluster(model, tokensPerSecond, busyShare) {
  drawState(model);
  drawFigures(model, tokensPerSecond);
  drawPlacement(model, busyShare);
  byId("cluster").classList.toggle("stale", model.state !== "ready" && !model.isPreview);
  byId("live").hidden = false;
}

/** Hides all figures, since none is known to be true. */
export function drawNoModel(state, reason) {
  drawBadge(state);
  setText(byId("trouble"), reason);
  setText(byId("waiting"), "");
  byId("live").hidden = true;
}

function drawBadge(state) {
  setText(byId("state"), state);
  byId("state").dataset.state = state;
}

function drawState(model) {
  drawBadge(model.paused ? "paused" : model.state);
  setText(byId("trouble"), model.error ?? "");
  setText(byId("waiting"), model.requests ? whyWaiting(model) : "");
  setText(byId("pause"), model.paused ? "Resume" : "Pause");
  byId("pause").value = model.paused ? "resume" : "pause";
}

/** Returns why a reply stands still, or "" if nothing holds it up. */
function whyWaiting({ state, paused, error }) {
  if (paused) return "The model is paused. Press Resume, under Cache controls.";
  const cause = error?.split("\n")[0] ?? "";
  if (state === "waiting") return `The reply waits for a worker. ${cause}`;
  return state === "ready" ? "" : `The reply waits while the model loads. ${cause}`;
}

function drawFigures(model, tokensPerSecond) {
  const figures = {
    "Tokens/s": tokensPerSecond && model.requests ? tokensPerSecond.toFixed(1) : "–",
    Requests: model.requests,
    "Cache hits": percent(model.cached_tokens, model.prompt_tokens),
    "Drafts taken": percent(model.draft_tokens_accepted, model.draft_tokens),
    Context: model.plan?.context.toLocaleString("en") ?? "–",
    Failovers: model.recoveries,
  };
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, String(value)));
  setChildren(byId("figures"), Object.entries(figures).map(figure));
}

function drawPlacement(model, busyShare) {
  const devices = plannedDevices(model);
  const unusedWorkers = model.workers.filter((worker) => !devices.some((device) => device.worker === worker));
  const cards = [
    ...devices.map((device) => deviceCard(device, model, busyShare)),
    ...unusedWorkers.map((worker) => unusedWorkerCard(worker, model)),
  ];
  if (!cards.length) {
    cards.push(element("li", {}, model.state === "unloaded" ? "It is loaded by its first request." : "No plan yet."));
  }
  setChildren(byId("devices"), cards);
  setChildren(byId("blocks"), devices.filter((device) => device.blocks).map(blockSegment));
}

/** Returns the plan's devices, each with the range of its blocks, its colour, and its worker if it has one. */
function plannedDevices({ plan, workers }) {
  let firstBlock = 0;
  return (plan?.devices ?? []).map((device, index) => {
    const worker = workers.find(({ name }) => device.name === name || device.name.startsWith(`${name}/`));
    const range = device.blocks > 1 ? `${firstBlock}–${firstBlock + device.blocks - 1}` : `${firstBlock}`;
    const colour = worker?.state === "away" ? "away" : `colour-${index % COLOUR_COUNT}`;
    firstBlock += device.blocks;
    return { ...device, worker, range, colour };
  });
}

function blockSegment(device) {
  const node = element("div", { className: device.colour }, `${device.name} ${device.range}`);
  node.style.flexGrow = device.blocks;
  return node;
}

function deviceCard(device, model, busyShare) {
  const parts = heldMemory(device, model);
  const usedBytes = parts.reduce((sum, { bytes }) => sum + bytes, 0);
  const bar = parts.map(({ name, bytes }) => {
    const node = element("span", { className: name });
    node.style.width = `${(100 * bytes) / Math.max(1, usedBytes, device.budget_bytes)}%`;
    return node;
  });
  const legend = parts.map(({ name, bytes }) => element("span", { className: name }, `${name} ${formatSize(bytes)}`));
  const facts = [describeLayers(device), `${formatSize(usedBytes)} of ${formatSize(device.budget_bytes)}`];
  if (device.name in model.progress) facts.push(describeProgress(model.progress[device.name]));
  return element(
    "li",
    { className: device.colour },
    cardTitle(device.name, model.isPreview ? "planned" : describeLocation(device.worker)),
    element("p", {}, facts.join("; ")),
    element("div", { className: "bar" }, bar),
    element("p", { className: "legend" }, legend),
    device.worker?.state === "in use" ? [busyMeter(busyShare(device.worker.name))] : [],
  );
}

function busyMeter(share) {
  return element("p", { className: "busy" }, `busy ${percent(share, 1)}`, element("progress", { value: share }));
}

/** Returns the parts of a device's memory. A model without an engine holds none, and an emptied one only its weights. */
function heldMemory(device, { state, emptied, isPreview }) {
  const fields = Object.entries(MEMORY_FIELDS).filter(([name, field]) => name !== "projector" || device[field]);
  return fields.map(([name, field]) => {
    const isHeld = isPreview || (!EMPTY_STATES.includes(state) && (!emptied || field === "weights_bytes"));
    return { name, bytes: isHeld ? device[field] : 0 };
  });
}

function describeLayers({ blocks, output }) {
  const layers = [];
  if (blocks) layers.push(blocks === 1 ? "1 block" : `${blocks} blocks`);
  if (output) layers.push("the output layer");
  return layers.join(" and ") || "embeddings";
}

function unusedWorkerCard(worker, model) {
  const className = worker.state === "away" ? "away" : "";
  const text = element("p", {}, describeUnusedWorker(worker, model));
  return element("li", { className }, cardTitle(worker.name, describeLocation(worker)), text);
}

function describeUnusedWorker(worker, { plan, progress }) {
  if (worker.error) return worker.error;
  const isOwnDevice = (name) => name.split("/")[0] === worker.name;
  const loadingDevice = Object.keys(progress).find(isOwnDevice);
  if (loadingDevice) return describeProgress(progress[loadingDevice]);
  const reason = plan?.unused.find(({ name }) => isOwnDevice(name))?.reason;
  return reason ? `Left out: it ${reason}.` : "Spare.";
}

function cardTitle(name, location) {
  return element("h3", {}, name, element("small", {}, location));
}

function describeLocation(worker) {
  if (!worker) return "this machine";
  if (worker.state === "away") return worker.paused ? "paused" : "away";
  return worker.round_trip_s ? `link ${(1000 * worker.round_trip_s).toFixed(1)} ms` : "remote";
}

function describeProgress(fraction) {
  return `${percent(fraction, 1)} loaded`;
}

function percent(part, whole) {
  return whole ? `${Math.round((100 * part) / whole)}%` : "–";
}
