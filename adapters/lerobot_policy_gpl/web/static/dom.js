// Helpers that build the page. A string becomes a text node, so a task or a mode's name is never parsed as HTML.

const renderedKeys = new WeakMap();

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

/** Rebuild the children only if `data` has changed, since replacing an element would cancel a click on it. */
export function updateChildren(element, data, buildChildren) {
  const key = JSON.stringify(data);
  if (renderedKeys.get(element) === key) return;
  renderedKeys.set(element, key);
  element.replaceChildren(...buildChildren());
}

// The Okabe-Ito palette, as in the reports.
const MODE_COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442"];

/** Set the CSS variable `--color` of `element` to the color of `mode`, one of the run's `modes`, and return it. */
export function applyModeColor(element, mode, modes) {
  element.style.setProperty("--color", MODE_COLORS[modes.indexOf(mode) % MODE_COLORS.length] ?? "gray");
  return element;
}
