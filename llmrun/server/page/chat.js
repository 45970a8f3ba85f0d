// Runs the conversation, which lasts as long as the tab, through reloads too.

import { call, events } from "./api.js";
import { byId, element } from "./dom.js";
import { picture, returnImages, startImages, takeImages } from "./images.js";
import { markdown } from "./markdown.js";

const STORAGE_KEY = "chat-v1";
const FOLLOW_MARGIN_PX = 60; // the log keeps scrolling with a reply while it is this near its end
const FINISH_NOTES = { length: " Cut off by the length limit.", cancelled: " Aborted." };
const LOST_IMAGE = { type: "text", text: "[An image was here, which the page could not keep.]\n" };

const log = byId("messages");
let messages = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]"); // replaced, and never changed in place
let running = null; // the AbortController of the reply in progress

/** Draws the stored conversation, and wires the composer's keys and buttons. */
export function startChat() {
  startImages();
  for (const message of messages) draw(addBubble(message.role), message);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send();
  };
  byId("prompt").onkeydown = (event) => {
    const isTouchScreen = matchMedia("(pointer: coarse)").matches; // where Enter is the only way to a new line
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouchScreen) {
      event.preventDefault();
      if (!running) send();
    }
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
  });
  byId("clear").onclick = () => {
    running?.abort();
    setMessages([]);
    log.replaceChildren();
    byId("prompt").focus();
  };
}

/** Sends the composer's text and images. If no reply comes at all, they go back there, to be sent again. */
async function send() {
  const images = await takeImages();
  const text = byId("prompt").value;
  if (!text.trim() && !images.length) return;
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: images.length ? parts : text };
  byId("prompt").value = "";
  log.querySelector(".unanswered")?.remove();

  const messagesBefore = messages;
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const questionBubble = addBubble("user");
  const replyBubble = addBubble("assistant");
  draw(questionBubble, question);
  draw(replyBubble, reply);
  log.scrollTop = log.scrollHeight;

  setRunning(new AbortController());
  await streamReply(question, reply, replyBubble);
  setRunning(null);

  if (messages !== messagesBefore) return; // a new chat has begun
  if (reply.content || reply.reasoning_content) {
    setMessages([...messages, question, reply]);
  } else {
    questionBubble.remove();
    replyBubble.classList.add("unanswered");
    byId("prompt").value ||= text;
    returnImages(images);
  }
}

/** Fills in `reply` as it arrives, and draws it at most once a frame. An error becomes the bubble's footer. */
async function streamReply(question, reply, bubble) {
  let footer = element("footer");
  let pendingFrame = 0;
  try {
    const response = await call("v1/chat/completions", requestBody(question), running.signal);
    for await (const event of events(response)) {
      const { delta, finish_reason } = event.choices[0];
      reply.content += delta.content ?? "";
      reply.reasoning_content += delta.reasoning_content ?? "";
      if (event.timings) footer.append(summary(event.timings, finish_reason));
      pendingFrame ||= requestAnimationFrame(() => {
        pendingFrame = 0;
        draw(bubble, { ...reply, content: withBoldClosed(reply.content) });
      });
    }
  } catch (error) {
    if (error.name === "AbortError") footer.append("Stopped.");
    else footer = element("footer", { className: "error", role: "alert" }, error.message);
  }
  cancelAnimationFrame(pendingFrame);
  draw(bubble, reply, footer);
}

/** Closes bold text that starts the last line, so that a heading doesn't show its stars while it streams in. */
function withBoldClosed(text) {
  return text.replace(/(^|\n)(\*\*[^*\n]*[^*\s])[ *]?$/, "$1$2**");
}

function requestBody(question) {
  const systemText = byId("system").value;
  const system = systemText.trim() ? [{ role: "system", content: systemText }] : [];
  return {
    model: byId("model").value,
    messages: [...system, ...messages, question],
    temperature: numberOrNull("temperature"),
    max_tokens: numberOrNull("max_tokens"),
    stream: true,
  };
}

function numberOrNull(inputId) {
  const text = byId(inputId).value;
  return text ? Number(text) : null;
}

function summary({ predicted_n, predicted_per_second, cache_n, prompt_n }, finishReason) {
  const speed = `${predicted_n} tokens at ${predicted_per_second.toFixed(1)} a second`;
  const cached = `${cache_n} of ${cache_n + prompt_n} prompt tokens were cached`;
  return `${speed}; ${cached}.${FINISH_NOTES[finishReason] ?? ""}`;
}

function addBubble(role) {
  return log.appendChild(element("article", { className: role, ariaLabel: role === "user" ? "You" : "The model" }));
}

/** Draws a message in its bubble, followed by any further nodes. Only the model's text is Markdown. */
function draw(bubble, { role, content, reasoning_content }, ...after) {
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
  const reasoning = reasoning_content ? [element("aside", { ariaLabel: "Reasoning" }, reasoning_content)] : [];
  const text = element("div", {}, role === "user" ? questionNodes(content) : markdown(content));
  bubble.replaceChildren(...reasoning, text, ...after);
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

function questionNodes(content) {
  if (typeof content === "string") return content;
  return content.map((part) => (part.image_url ? picture(part.image_url.url) : part.text));
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  log.ariaBusy = String(Boolean(running));
}

/** Stores the conversation. Where its images don't fit, its text alone outlasts a reload. */
function setMessages(newMessages) {
  messages = newMessages;
  for (const replacer of [undefined, (_, value) => (value?.image_url ? LOST_IMAGE : value)]) {
    try {
      return sessionStorage.setItem(STORAGE_KEY, JSON.stringify(messages, replacer));
    } catch {
      // It is too long to be stored.
    }
  }
}
