// The camera images, with the plans drawn on them.

import { applyModeColor, createElement, getElement, setText, updateChildren } from "./dom.js";

const DOTS_TEXT = "Dots are the drawn plans, by mode. The ring is the selected one.";
const NO_MAP_TEXT = "This run has no plan-to-pixel map, so its plans cannot be drawn on the images.";

/** Show each camera. `onClick` receives a position in pixels, where the center of the top left pixel is (0, 0). */
export function renderCameras({ cameras, markers, status, run }, onClick) {
  const container = getElement("cameras");
  const layouts = cameras.map(({ key, width, height }) => ({ key, width, height }));
  updateChildren(container, layouts, () => layouts.map((layout) => buildCamera(layout, onClick)));
  cameras.forEach((camera, index) => {
    const figure = container.children[index];
    const image = figure.querySelector("img");
    const source = `data:image/jpeg;base64,${camera.jpeg}`;
    if (image.src !== source) image.src = source;
    const cameraMarkers = markers.filter((marker) => marker.camera === camera.key);
    updateChildren(figure.querySelector(".markers"), cameraMarkers, () => buildMarkers(cameraMarkers, camera, run));
  });
  const hasPixelMap = markers.length > 0;
  setText("legend", status.mode === null ? "" : hasPixelMap ? DOTS_TEXT : NO_MAP_TEXT);
}

function buildCamera({ key, width, height }, onClick) {
  const name = key.split(".").at(-1);
  const image = createElement("img", { alt: `The camera ${name}`, draggable: false });
  image.onclick = (event) => {
    const bounds = image.getBoundingClientRect();
    const x = convertToPixel((event.clientX - bounds.left) / bounds.width, width);
    const y = convertToPixel((event.clientY - bounds.top) / bounds.height, height);
    onClick({ camera: key, x, y });
  };
  const markers = createElement("div", { className: "markers" });
  const figure = createElement("figure", {}, image, markers, createElement("figcaption", {}, name));
  figure.style.setProperty("--aspect-ratio", width / height);
  return figure;
}

function convertToPixel(fraction, size) {
  const coordinate = Math.min(Math.max(fraction * size - 0.5, 0), size - 1);
  return Math.round(coordinate * 10) / 10;
}

/** The first marker of each mode has its name. The selected plan's takes precedence. */
function buildMarkers(markers, camera, run) {
  const labeledMarkers = new Map();
  for (const marker of markers) {
    const previous = labeledMarkers.get(marker.mode);
    if (!previous || (marker.kind === "selected" && previous.kind !== "selected")) {
      labeledMarkers.set(marker.mode, marker);
    }
  }
  const elements = markers.map((marker) => [marker, createElement("i", { className: marker.kind })]);
  for (const marker of labeledMarkers.values()) {
    elements.push([marker, createElement("span", { className: "label" }, marker.mode)]);
  }
  return elements.map(([marker, element]) => {
    element.dataset.mode = marker.mode;
    element.style.left = `${(100 * (marker.x + 0.5)) / camera.width}%`;
    element.style.top = `${(100 * (marker.y + 0.5)) / camera.height}%`;
    return applyModeColor(element, marker.mode, run.modes);
  });
}
