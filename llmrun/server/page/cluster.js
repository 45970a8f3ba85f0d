// Draws one model's entry in /status: its figures, where its blocks sit, and what each device holds.

import { byId, element, setText } from "./dom.js";

const PARTS = { weights: "weights_bytes", KV: "kv_bytes", compute: "compute_bytes" };
const COLOURS = 6;

export const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function drawCluster(model, tokensPerSecond) {
  const state = model.paused ? "paused" : model.state;
  setText(byId("state"), state);
  byId("state").dataset.state = state;
  setText(byId("trouble"), model.error ?? "");
  setText(byId("pause"), model.paused ? "Resume" : "Pause");
  byId("pause").dataset.route = model.paused ? "continue_generation" : "pause_generation";

  const figures = {
    "Tokens/s": tokensPerSecond ? tokensPerSecond.toFixed(1) : "–",
    Requests: model.requests,
    "Cache hits": share(model.cached_tokens, model.prompt_tokens),
    "Drafts taken": share(model.draft_tokens_accepted, model.draft_tokens),
    Context: model.plan?.context.toLocaleString("en") ?? "–",
    Failovers: model.recoveries,
  };
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, String(value)));
  replace("figures", Object.entries(figures).map(figure));

  const devices = placed(model);
  const others = model.workers.filter((worker) => !devices.some((device) => device.worker === worker));
  const cards = [...devices.map((device) => card(device, model)), ...others.map((worker) => bystander(worker, model))];
  const nothing = element("li", {}, model.state === "unloaded" ? "It is loaded by its first request." : "No plan yet.");
  replace("devices", cards.length ? cards : [nothing]);
  replace("blocks", devices.filter((device) => device.blocks).map(segment));
  byId("cluster").classList.toggle("stale", model.state !== "ready");
}

/** The plan's devices, each with its blocks' range, its worker and its colour. */
function placed({ plan, workers }) {
  let next = 0;
  return (plan?.devices ?? []).map((device, index) => {
    const worker = workers.find(({ name }) => device.name === name || device.name.startsWith(`${name}/`));
    const range = device.blocks > 1 ? `${next}–${next + device.blocks - 1}` : `${next}`;
    next += device.blocks;
    return { ...device, worker, range, colour: worker?.state === "away" ? "away" : `colour-${index % COLOURS}` };
  });
}

function segment(device) {
  const node = element("div", { className: device.colour }, `${device.name} ${device.range}`);
  node.style.flexGrow = device.blocks;
  return node;
}

function card(device, { state, emptied, progress }) {
  const isHeld = (key) => state !== "unloaded" && (!emptied || key === "weights_bytes");
  const held = Object.entries(PARTS).map(([name, key]) => [name, isHeld(key) ? device[key] : 0]);
  const used = held.reduce((sum, [, bytes]) => sum + bytes, 0);
  const bar = held.map(([name, bytes]) => {
    const part = element("span", { className: name });
    part.style.width = `${(100 * bytes) / Math.max(1, used, device.budget_bytes)}%`;
    return part;
  });
  const holds = [device.blocks && plural(device.blocks, "block"), device.output && "the output layer"].filter(Boolean);
  const loading = device.name in progress ? `; ${share(progress[device.name], 1)} loaded` : "";
  return element(
    "li",
    { className: device.colour },
    title(device.name, device.worker),
    element("p", {}, `${holds.join(" and ") || "embeddings"}; ${size(used)} of ${size(device.budget_bytes)}${loading}`),
    element("div", { className: "bar" }, bar),
    element("p", { className: "legend" }, held.map(([name, bytes]) => element("span", { className: name }, `${name} ${size(bytes)}`))),
  );
}

function bystander(worker, { plan, progress }) {
  const reason = plan?.unused.find(({ name }) => name.split("/")[0] === worker.name)?.reason;
  const loading = Object.entries(progress).find(([name]) => name.split("/")[0] === worker.name);
  const text = worker.error ?? (loading ? `${share(loading[1], 1)} loaded` : reason ? `Left out: it ${reason}.` : "Spare.");
  return element("li", { className: worker.state === "away" ? "away" : "" }, title(worker.name, worker), element("p", {}, text));
}

function title(name, worker) {
  const link = worker?.round_trip_s ? `link ${(1000 * worker.round_trip_s).toFixed(1)} ms` : "remote";
  const place = !worker ? "this machine" : worker.state === "away" ? "away" : link;
  return element("h3", {}, name, element("small", {}, place));
}

/** Only if they differ, which keeps a selection and a screen reader's place. */
function replace(id, nodes) {
  const old = byId(id).children;
  if (old.length !== nodes.length || nodes.some((node, index) => !node.isEqualNode(old[index]))) {
    byId(id).replaceChildren(...nodes);
  }
}
