// Wires the buttons that flush, pause, reload and unload a model, and keeps the list of events.

import { callOwn } from "./api.js";
import { formatSize } from "./cluster.js";
import { byId, element, setText } from "./dom.js";
import { chosenModel } from "./models.js";

const MAX_EVENTS = 50;
const BUSY = "A reply is open. Stop it or let it finish, and then press this again.";
// By the name of the model's method, which is its button's value.
const OUTCOMES = {
  flush_cache: "Cache flushed.",
  empty_device_cache: "Device cache emptied.",
  pause: "Generation paused.",
  resume: "Generation continued.",
  reload: "The weights were read again.",
  unload: "Unloaded.",
};

export function startControls() {
  byId("controls").onclick = ({ target }) => {
    if (target.value && target.ariaDisabled !== "true") run(target);
  };
}

/** Adds a line to the top of the list of events. */
export function report(text, className = "") {
  const time = element("time", {}, new Date().toLocaleTimeString("en-GB"));
  byId("events").prepend(element("li", { className }, time, text));
  byId("events").children[MAX_EVENTS]?.remove();
}

/** Calls a button's method. Until that returns, the button shows as pending, and further presses do nothing. */
async function run(button) {
  const method = button.value;
  button.ariaDisabled = "true"; // unlike `disabled`, it keeps the focus
  show(method === "reload" ? "Reload is pending. It starts when the open replies have finished." : "Pending.");
  try {
    const freedBytes = await callOwn(method, chosenModel());
    finish(OUTCOMES[method] + (freedBytes ? ` That freed ${formatSize(freedBytes)}.` : ""));
  } catch (error) {
    finish(error.cause?.class === "BusyError" ? BUSY : error.message, "error");
  }
  button.ariaDisabled = null;
}

function finish(text, className) {
  show(text, className);
  report(text, className);
}

function show(text, className = "") {
  setText(byId("outcome"), text);
  byId("outcome").className = className;
  byId("outcome").scrollIntoView({ block: "nearest" });
}
