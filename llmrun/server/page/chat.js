// Sends the open conversation's messages, and wires the composer and the buttons of each turn.

import { call, events } from "./api.js";
import { current, onOpen, openCopy, save, setWriting } from "./conversations.js";
import { byId, copy, setText } from "./dom.js";
import { answeredMessages, questionOf, samplingOf } from "./export.js";
import { hasImages, startImages, takeImages } from "./images.js";
import { chosenModel, whyNoChat } from "./models.js";
import { drawEditor, drawRunningTurn, drawTurns } from "./turns.js";

const DOUBLE_CLICK_MS = 500; // for so long after Send, its button doesn't stop the reply
const SAVE_MS = 1000; // between two saves of a reply that is being written
const COPIED_MS = 1500;
const DRAFT_KEY = "draft";
const CONTEXT_ADVICE = "Press New chat, or edit a message to make the conversation shorter.";

const log = byId("messages");
let running = null; // the reply in progress, as { conversation, turn, replaces, controller, startedAt }

export function startChat() {
  startImages();
  onOpen(() => {
    if (running?.conversation !== current) running?.controller.abort();
    draw();
    log.scrollTop = log.scrollHeight;
  });
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (!running) send();
    else if (performance.now() - running.startedAt > DOUBLE_CLICK_MS) running.controller.abort();
  };
  byId("prompt").value ||= localStorage.getItem(DRAFT_KEY) ?? "";
  byId("prompt").oninput = ({ target }) => localStorage.setItem(DRAFT_KEY, target.value);
  byId("prompt").onkeydown = (event) => {
    const isTouchScreen = matchMedia("(pointer: coarse)").matches; // where Enter is the only way to a new line
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouchScreen) {
      event.preventDefault();
      send();
    }
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !byId("login").open) running?.controller.abort();
  });
  addEventListener("pagehide", () => {
    if (running) save(running.conversation);
  });
  log.onclick = ({ target }) => {
    if (target.matches("button")) act(target, [...log.children].indexOf(target.closest(".turn")));
  };
}

/** Sends the composer's text and images. They stay there if the chosen model can't take them. */
async function send() {
  const withImages = await hasImages();
  const text = byId("prompt").value;
  if (running || !(text.trim() || withImages) || !canSend(withImages)) return;
  byId("prompt").value = "";
  localStorage.removeItem(DRAFT_KEY);
  answer({ text, images: takeImages() });
}

function canSend(withImages) {
  const reason = running ? "Wait for the reply, or stop it." : whyNoChat(withImages);
  setText(byId("composer-error"), reason);
  return !reason;
}

function act(button, index) {
  const turn = current.turns[index];
  if (button.value === "copy") copyFrom(button, turn.reply.content);
  if (button.value === "copy-code") copyFrom(button, button.nextSibling.textContent);
  if (button.value === "retry") askAgain(index, turn.text);
  if (button.value === "edit") drawEditor(index, turn.text);
  if (button.value === "resend") askAgain(index, button.previousSibling.value);
  if (button.value === "cancel") draw();
}

async function copyFrom(button, text) {
  await copy(text).then(() => setText(button, "Copied"), () => setText(button, "Not copied"));
  setTimeout(() => setText(button, "Copy"), COPIED_MS);
}

/** Answers a turn anew. For any but the last that happens in a new conversation, so that the later turns are kept. */
function askAgain(index, text) {
  const { images } = current.turns[index];
  if (!(text.trim() || images.length) || !canSend(images.length > 0)) return;
  const isLast = index === current.turns.length - 1;
  if (!isLast) openCopy(index);
  answer({ text, images }, isLast ? current.turns[index] : null);
}

/** Adds a turn, and streams its reply. The turn that it `replaces` stays stored, until that reply has come whole. */
async function answer(question, replaces) {
  const conversation = current;
  const turn = { ...question, reply: { content: "", reasoning: "", note: "This reply is unfinished." } };
  conversation.model = chosenModel();
  const body = requestBody({ ...conversation, turns: conversation.turns.filter((each) => each !== replaces) }, turn);
  conversation.turns.push(turn);
  running = { conversation, turn, replaces, controller: new AbortController(), startedAt: performance.now() };
  setWriting(conversation);
  save(conversation);
  draw();
  log.scrollTop = log.scrollHeight;

  const isWhole = await streamReply(body, running);
  if (isWhole || !replaces?.reply.content) {
    conversation.turns = conversation.turns.filter((each) => each !== replaces);
  } else if (replaces.text === turn.text) {
    conversation.turns.pop();
    setText(byId("composer-error"), `${turn.reply.error ?? "Stopped."} The earlier reply stays.`);
  }
  running = null;
  setWriting(null);
  save(conversation);
  draw();
}

/** Fills in the turn's reply as it arrives, and draws it at most once a frame. Returns whether it came whole. */
async function streamReply(body, { conversation, turn, controller }) {
  const { reply } = turn;
  const saving = setInterval(() => save(conversation), SAVE_MS);
  let pendingFrame = 0;
  let note = "";
  try {
    const response = await call("v1/chat/completions", body, { signal: controller.signal });
    for await (const event of events(response)) {
      const { delta, finish_reason } = event.choices[0];
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning_content ?? "";
      if (event.timings) note = summary(event.timings, finish_reason, body.max_tokens);
      pendingFrame ||= requestAnimationFrame(() => {
        pendingFrame = 0;
        if (conversation === current) drawRunningTurn(turn);
      });
    }
  } catch (error) {
    if (error.name === "AbortError") note = "Stopped.";
    else if (error.cause?.code === "context_length_exceeded") reply.error = overflowMessage(error.message);
    else reply.error = error.message;
  }
  reply.note = note;
  clearInterval(saving);
  cancelAnimationFrame(pendingFrame);
  return !reply.error && !controller.signal.aborted;
}

function requestBody({ model, settings, turns }, turn) {
  const system = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
  return {
    model,
    messages: [...system, ...answeredMessages(turns), questionOf(turn)],
    ...samplingOf(settings),
    reasoning_effort: settings.reasoning || null,
    stream: true,
  };
}

/** Keeps the server's figures, and replaces its advice, which is about flags. */
function overflowMessage(message) {
  return `${message.split(" Shorten it")[0]} ${CONTEXT_ADVICE}`;
}

function summary({ predicted_n, predicted_per_second, cache_n, prompt_n }, finishReason, maxTokens) {
  const speed = `${predicted_n} tokens at ${predicted_per_second.toFixed(1)} a second`;
  const figures = `${speed}; ${cache_n} of ${cache_n + prompt_n} prompt tokens were cached.`;
  if (finishReason === "cancelled") return `${figures} Aborted.`;
  if (finishReason !== "length") return figures;
  if (predicted_n === maxTokens) return `${figures} It was cut off: raise Most tokens under Settings.`;
  return `${figures} It was cut off by a full context, or by the server's limit. ${CONTEXT_ADVICE}`;
}

function draw() {
  drawTurns(current.turns.filter((each) => each !== running?.replaces), running?.turn);
  setText(byId("send"), running ? "Stop" : "Send");
  log.ariaBusy = String(Boolean(running));
}
