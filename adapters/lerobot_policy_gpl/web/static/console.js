// The page's state, its polling loops and its controls. The server decides which commands are available.

import { renderCameras } from "./cameras.js";
import { Connection, ConnectionError, INVALID_TOKEN_CODE } from "./connection.js";
import { createElement, getElement, setText, updateChildren } from "./dom.js";
import { OUTCOMES_BY_NAME, renderDecisions, renderEpisodes, renderModes } from "./sidebar.js";

const VIEW_INTERVAL_MS = 80;
const FAST_VIEW_INTERVAL_MS = 10; // after a command, so that its result shows at once
const FAST_VIEW_DURATION_MS = 300;
const HISTORY_INTERVAL_MS = 1000;
const RECONNECT_INTERVAL_MS = 1000;
const ERROR_DURATION_MS = 8000;
const EMPTY_HISTORY = { episodes: [], modes: [], verdict: "" };
const PHASE_LABELS = {
  ready: "Ready",
  running: "Running",
  stopped: "Stopped",
  scoring: "Enter the outcome",
  ended: "Ended",
  held: "Stopped",
};
const BUTTON_IDS_BY_KEY = {
  enter: "start",
  escape: "stop",
  s: "success",
  f: "failure",
  v: "void",
  arrowleft: "previous-frame",
  arrowright: "next-frame",
};

let connection = null; // null while disconnected
let state = null;
let requestedRobot = null;
let actionTime = -Infinity;
let error = { text: "", expiryTime: 0 };

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

async function stayConnected() {
  for (;;) {
    const newConnection = new Connection();
    try {
      const run = await newConnection.open(sessionStorage.getItem("token") ?? "");
      connection = newConnection;
      state = { run, robots: [], robot: null, status: null, cameras: [], markers: [], history: EMPTY_HISTORY };
      await pollServer();
    } catch (caught) {
      if (!(caught instanceof ConnectionError)) console.error(caught);
      newConnection.close();
      connection = null;
      renderConnection(caught.message || "Disconnected. Reconnecting…");
      await (caught.code === INVALID_TOKEN_CODE ? promptForToken() : sleep(RECONNECT_INTERVAL_MS));
    }
  }
}

async function promptForToken() {
  const form = getElement("login");
  renderConnection("Not connected");
  setText("login-error", sessionStorage.getItem("token") ? "That token is incorrect." : "");
  getElement("main").hidden = true;
  form.hidden = false;
  getElement("token").focus();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  sessionStorage.setItem("token", getElement("token").value.trim());
  form.reset();
  form.hidden = true;
}

async function pollServer() {
  let historyTime = -Infinity;
  for (;;) {
    const previousPhase = state.status?.phase;
    await refreshView();
    if (state.status?.phase !== previousPhase || performance.now() - historyTime > HISTORY_INTERVAL_MS) {
      historyTime = performance.now();
      await refreshHistory();
    }
    await sleep(performance.now() - actionTime < FAST_VIEW_DURATION_MS ? FAST_VIEW_INTERVAL_MS : VIEW_INTERVAL_MS);
    await new Promise(requestAnimationFrame); // A hidden tab gets no frames, so it does not poll.
  }
}

async function refreshView() {
  const robot = requestedRobot;
  const reply = await sendRequest({ type: "view", robot });
  if (reply === null) return;
  Object.assign(state, reply);
  if (robot !== null && reply.robot !== null && reply.robot !== robot) {
    showError(`The robot ${robot} has disconnected. This is now ${reply.robot}.`);
  }
  if (requestedRobot === robot) requestedRobot = reply.robot; // The operator may have selected another meanwhile.
  render();
}

async function refreshHistory() {
  if (!state.run.is_adapting) return;
  state.history = (await sendRequest({ type: "history", robot: state.robot })) ?? state.history;
  render();
}

/** Return the reply, or show its error and return null. */
async function sendRequest(request) {
  const reply = await connection.sendRequest(request);
  if (reply.error === undefined) return reply;
  showError(reply.error);
  return null;
}

/** Send what the operator has asked for. If the server does not confirm it, say so. */
async function sendAction(request) {
  error = { text: "", expiryTime: 0 };
  actionTime = performance.now();
  try {
    await sendRequest(request);
    if (request.type === "correction") await refreshHistory();
  } catch {
    showError("The server did not confirm that. Check it after reconnecting.");
  }
}

function sendCommand(command) {
  if (!isAvailable(command.type)) return;
  sendAction({ type: "command", robot: state.robot, episode_id: state.status.episode_id, command });
}

function isAvailable(commandType) {
  return connection !== null && (state.status?.command_types.includes(commandType) ?? false);
}

function showError(text) {
  error = { text, expiryTime: performance.now() + ERROR_DURATION_MS };
  renderNotice();
}

function render() {
  const { run, status } = state;
  getElement("main").hidden = false;
  getElement("robot").hidden = status === null;
  getElement("no-robot").hidden = status !== null;
  setText("run", run.run === null ? "Stock policy" : `Run ${run.run}`);
  renderRobotMenu();
  setText("alarm", `Failure alarm at step ${status?.alarm_step}: this episode is likely to fail.`);
  getElement("alarm").hidden = status === null || status.alarm_step === null;
  if (status !== null) {
    renderStatus(status);
    renderPosition(status.position);
    renderCameras(state, (click) => sendCommand({ type: "steer", click }));
  }
  renderModes(state, (mode) => sendCommand({ type: "steer", mode }));
  renderDecisions(state);
  renderEpisodes(state, (planId, outcome) => sendAction({ type: "correction", plan_id: planId, outcome }));
  renderConnection("Connected");
  renderNotice();
}

function renderConnection(text) {
  setText("connection", text);
  document.body.classList.toggle("disconnected", connection === null);
  document.body.classList.toggle("steerable", isAvailable("steer"));
  for (const control of document.querySelectorAll("[data-command]")) {
    const isDisabled = !isAvailable(control.dataset.command);
    // Disabling the text field between two episodes would take the focus from an operator who is typing.
    if (control.id !== "request" && control.disabled !== isDisabled) control.disabled = isDisabled;
  }
}

function renderNotice() {
  const text = performance.now() < error.expiryTime ? error.text : (state?.status?.notice ?? "");
  setText("notice", text);
  getElement("notice").hidden = !text;
}

function renderRobotMenu() {
  const { robots, robot } = state;
  const menu = getElement("robots");
  getElement("robot-field").hidden = robots.length < 2;
  updateChildren(menu, [robots, robot], () =>
    robots.map(({ name, is_alarmed }) => {
      return createElement("option", { value: name, selected: name === robot }, is_alarmed ? `${name} (alarm)` : name);
    }),
  );
}

function renderStatus(status) {
  const { position } = status;
  const episodeText = `Episode ${status.episode_number}, step ${status.step}`;
  setText("task", status.task);
  setText("progress", position ? `Frame ${position.frame + 1} of ${position.frame_count}` : episodeText);
  setText("phase", PHASE_LABELS[status.phase]);
  getElement("phase").dataset.phase = status.phase;
  getElement("repeat").hidden = !status.supported_types.includes("repeat");
  getElement("outcome-buttons").hidden = !status.supported_types.includes("outcome");
}

function renderPosition(position) {
  getElement("position").hidden = position === null;
  if (position === null) return;
  updateChildren(getElement("recording"), [position.episode_ids, position.recording], () =>
    position.episode_ids.map((id, index) => {
      return createElement("option", { value: index, selected: index === position.recording }, `Episode ${id}`);
    }),
  );
  const slider = getElement("frame");
  const positionKey = `${position.recording}/${position.frame}`;
  if (slider.dataset.position !== positionKey) {
    slider.dataset.position = positionKey; // Otherwise each poll would undo a drag.
    slider.max = position.frame_count - 1;
    slider.value = position.frame;
  }
}

function seekFrame(frame) {
  sendCommand({ type: "seek", recording: state.status.position.recording, frame: Math.max(frame, 0) });
}

function handleKey(event) {
  const key = event.key.toLowerCase();
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const isForFocusedControl = event.target.matches(key === "enter" ? "input, select, button" : "input, select");
  if (!(key in BUTTON_IDS_BY_KEY) || hasModifier || event.repeat || (isForFocusedControl && key !== "escape")) return;
  getElement(BUTTON_IDS_BY_KEY[key]).click(); // A disabled button ignores this.
}

function bindControls() {
  for (const type of ["start", "repeat", "stop"]) {
    getElement(type).onclick = () => sendCommand({ type });
  }
  for (const [name, outcome] of Object.entries(OUTCOMES_BY_NAME)) {
    getElement(name).onclick = () => sendCommand({ type: "outcome", outcome });
  }
  getElement("steer").onsubmit = () => {
    const field = getElement("request");
    sendCommand({ type: "steer", text: field.value });
    field.blur(); // The keys now start and score the episode.
  };
  getElement("request").onfocus = (event) => event.target.select();
  getElement("clear-request").onclick = () => sendCommand({ type: "steer" });
  getElement("previous-frame").onclick = () => seekFrame(state.status.position.frame - 1);
  getElement("next-frame").onclick = () => seekFrame(state.status.position.frame + 1);
  getElement("frame").onchange = (event) => seekFrame(event.target.valueAsNumber);
  getElement("recording").onchange = (event) => {
    sendCommand({ type: "seek", recording: Number(event.target.value), frame: 0 });
  };
  getElement("robots").onchange = (event) => {
    requestedRobot = event.target.value;
    event.target.blur();
  };
  document.addEventListener("submit", (event) => event.preventDefault());
  document.addEventListener("keydown", handleKey);
  // After a click with the pointer, Enter must start the episode and not repeat the click.
  document.addEventListener("click", (event) => event.detail > 0 && event.target.closest("button")?.blur());
}

bindControls();
stayConnected();
