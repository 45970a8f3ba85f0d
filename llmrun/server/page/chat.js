// The conversation. It lasts as long as the tab, through reloads too.

import { call, events } from "./api.js";
import { byId, element } from "./dom.js";
import { markdown } from "./markdown.js";

const STORED = "chat-v1";
const log = byId("messages");
let messages = JSON.parse(sessionStorage.getItem(STORED) ?? "[]");
let running = null;

export function startChat() {
  for (const message of messages) draw(addBubble(message.role), message);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send();
  };
  byId("prompt").onkeydown = (event) => {
    // A phone's Enter is its only way to a new line.
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches) {
      event.preventDefault();
      if (!running) send();
    }
  };
  addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  byId("clear").onclick = () => {
    running?.abort();
    keep([]);
    log.replaceChildren();
    byId("prompt").focus();
  };
}

async function send() {
  const question = { role: "user", content: byId("prompt").value };
  if (!question.content.trim()) return;
  byId("prompt").value = "";
  log.querySelector(".unanswered")?.remove();
  const [asked, bubble, earlier] = [addBubble("user"), addBubble("assistant"), messages];
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  let [footer, frame] = [element("footer"), 0];
  draw(asked, question);
  draw(bubble, reply);
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    for await (const event of events(await call("v1/chat/completions", request(question), running.signal))) {
      const { delta, finish_reason } = event.choices[0];
      reply.content += delta.content ?? "";
      reply.reasoning_content += delta.reasoning_content ?? "";
      if (event.timings) footer.append(summary(event.timings, finish_reason));
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        draw(bubble, { ...reply, content: withBoldClosed(reply.content) });
      });
    }
  } catch (error) {
    if (error.name === "AbortError") footer.append("Stopped.");
    else footer = element("footer", { className: "error", role: "alert" }, error.message);
  }
  cancelAnimationFrame(frame);
  draw(bubble, reply, footer);
  setRunning(null);
  if (messages !== earlier) return; // a new chat has begun
  if (reply.content || reply.reasoning_content) {
    keep([...messages, question, reply]);
  } else { // the question goes back, to be sent again
    asked.remove();
    bubble.classList.add("unanswered");
    byId("prompt").value ||= question.content;
  }
}

/** So that a heading in bold doesn't show its stars until it is whole. */
const withBoldClosed = (text) => text.replace(/(^|\n)(\*\*[^*\n]*[^*\s])[ *]?$/, "$1$2**");

function request(question) {
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  const number = (id) => (byId(id).value ? Number(byId(id).value) : null);
  return {
    model: byId("model").value,
    messages: [...system, ...messages, question],
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
    stream: true,
  };
}

function summary({ predicted_n, predicted_per_second, cache_n, prompt_n }, reason) {
  const end = { length: " Cut off by the length limit.", cancelled: " Aborted." }[reason] ?? "";
  const cached = `${cache_n} of ${cache_n + prompt_n} prompt tokens were cached`;
  return `${predicted_n} tokens at ${predicted_per_second.toFixed(1)} a second; ${cached}.${end}`;
}

function addBubble(role) {
  return log.appendChild(element("article", { className: role, ariaLabel: role === "user" ? "You" : "The model" }));
}

function draw(bubble, { role, content, reasoning_content }, ...after) {
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  const thought = reasoning_content ? [element("aside", { ariaLabel: "Reasoning" }, reasoning_content)] : [];
  bubble.replaceChildren(...thought, element("div", {}, role === "user" ? content : markdown(content)), ...after);
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  log.ariaBusy = String(Boolean(running));
}

function keep(newMessages) {
  messages = newMessages;
  try {
    sessionStorage.setItem(STORED, JSON.stringify(messages));
  } catch {
    // It is too long to be stored, and lasts until a reload.
  }
}
