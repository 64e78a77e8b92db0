// Each mode's record, the meta-policy's decisions, and the past episodes.

import { applyModeColor, createElement, getElement, setText, updateChildren } from "./dom.js";

export const OUTCOMES_BY_NAME = { success: true, failure: false, void: "void" };
const NOT_ADAPTING_TEXT = "Start the server with --outcomes FILE to record and correct outcomes.";

/** List the task's modes. `onRequest` receives the name of one that is clicked. */
export function renderModes({ run, status, history }, onRequest) {
  const names = status?.modes ?? run.modes;
  const list = getElement("modes");
  updateChildren(list, [names, history.modes], () =>
    names.map((name) => {
      const record = history.modes.find((mode) => mode.name === name);
      // The only mode with outcomes is trivially the best of them.
      const chanceBest = history.modes.length > 1 ? record?.chance_best : undefined;
      return applyModeColor(buildMode(name, record, chanceBest, onRequest), name, run.modes);
    }),
  );
  names.forEach((name, index) => list.children[index].classList.toggle("selected", name === status?.mode));
  getElement("active-request").hidden = !status?.request;
  setText("request-text", status?.request ?? "");
  setText("verdict", history.verdict);
}

function buildMode(name, record, chanceBest, onRequest) {
  const bar = createElement("span", { className: "bar" });
  bar.style.setProperty("--fraction", chanceBest ?? 0);
  const chanceText = chanceBest === undefined ? "" : `${Math.round(100 * chanceBest)}% best`;
  const button = createElement(
    "button",
    { title: "Request this mode", onclick: () => onRequest(name) },
    createElement("b", {}, name),
    createElement("span", { className: "record" }, formatRecord(record)),
    bar,
    createElement("span", { className: "muted" }, chanceText),
  );
  button.dataset.command = "steer";
  return createElement("li", {}, button);
}

function formatRecord(record) {
  if (!record) return "no outcomes";
  const overall = `${record.count} ${record.count === 1 ? "episode" : "episodes"}, mean ${formatScore(record.mean)}`;
  const hasChanged = record.count_since_change > 0 && record.count_since_change < record.count;
  return hasChanged ? `${overall}, latest ${formatScore(record.mean_since_change)}` : overall;
}

function formatScore(score) {
  return String(Number(score.toPrecision(2)));
}

export function renderDecisions({ run, status }) {
  const decisions = status?.decisions ?? [];
  updateChildren(getElement("decisions"), decisions, () =>
    decisions.map((decision) => {
      const [, kind, actionCount] = decision;
      const item = createElement("li", { className: kind, title: formatDecision(decision) }, kind);
      item.style.flexGrow = actionCount;
      return item;
    }),
  );
  let text = run.has_meta_policy ? "No decisions yet." : "Off. Enable it with --replan meta.";
  if (decisions.length > 0) {
    const signals = Object.entries(status.signals).map(([name, value]) => `${name} ${formatScore(value)}`);
    text = `${formatDecision(decisions.at(-1))}. Signals: ${signals.join(", ")}.`;
  }
  setText("latest-decision", text);
}

function formatDecision([step, kind, actionCount]) {
  return `Step ${step}: ${kind}, execute ${actionCount}`;
}

/** List the past episodes. `onCorrection` receives a plan's id and its new outcome. */
export function renderEpisodes({ run, status, history }, onCorrection) {
  const { episodes } = history;
  getElement("history").hidden = Boolean(status?.position); // A dataset's recordings get no outcomes.
  updateChildren(getElement("episodes"), episodes, () => episodes.map((row) => buildEpisode(row, run, onCorrection)));
  const emptyText = run.is_adapting ? "None yet." : NOT_ADAPTING_TEXT;
  setText("no-episodes", episodes.length > 0 ? "" : emptyText);
}

function buildEpisode(row, run, onCorrection) {
  const outcomeName = row.void ? "void" : { 1: "success", 0: "failure" }[row.score];
  const buttons = Object.entries(OUTCOMES_BY_NAME).map(([name, outcome]) => {
    const properties = { className: `small ${name}`, ariaPressed: String(name === outcomeName) };
    return createElement("button", { ...properties, onclick: () => onCorrection(row.id, outcome) }, name);
  });
  const hasOtherScore = !outcomeName && row.score !== null;
  const description = hasOtherScore ? `${row.mode}: ${formatScore(row.score)}` : row.mode;
  const item = createElement(
    "li",
    { title: `${row.task}\n${new Date(row.drawn_at).toLocaleString()}` },
    createElement("span", { className: "muted" }, String(row.number)),
    createElement("span", { className: "mode" }, description),
    createElement("span", { className: "segments" }, ...buttons),
  );
  item.dataset.number = row.number;
  return applyModeColor(item, row.mode, run.modes);
}
