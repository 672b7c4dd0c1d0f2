// The side panel. It shows what the keys apply to: the selection, or else the cursor's image.

import { getTopClasses } from "./decisions.js";
import { $, createBar, createElement, createImage, createPlaceholder, formatCount, setChildren } from "./dom.js";
import { createThumbnail } from "./grid.js";
import * as store from "./store.js";

const MAX_SELECTION_THUMBNAILS = 12;

const { getClassTitle, getImageUrl, getLabel, getPredictionTitle, state } = store;

let renderedInputs = [];

// Returns whether the panel has to be rendered again for `inputs`.
function updateInputs(...inputs) {
  const isSame = inputs.length === renderedInputs.length && inputs.every((x, i) => x === renderedInputs[i]);
  renderedInputs = inputs;
  return !isSame;
}

// `image` is an image of the review, or an upload, for which `id` is null.
export function renderImageDetails(image, id, handleKey) {
  const label = id && getLabel(id);
  const name = id ? store.getImageName(id) : image.name;
  const isMissing = store.isMissing(id);
  if (!updateInputs(image, label, name, isMissing)) return;
  const labelTexts = [
    image.training_label && image.training_label !== label && `Training label: ${getClassTitle(image.training_label)}`,
    label && `Decision: ${getClassTitle(label)}`,
  ].filter(Boolean);
  const preview = isMissing
    ? createPlaceholder("File missing")
    : createImage(image.preview ?? `${getImageUrl(id)}?large=1`, name);
  const frame = image.has_box && !isMissing && createImage(`${getImageUrl(id)}/frame`, "The box in its frame");
  const neighborPanel = createElement("div.neighbors");
  setChildren(
    $("#details"),
    createElement(frame ? "div.preview.with-frame" : "div.preview", {}, preview, frame),
    createElement(
      "div.prediction",
      {},
      createElement(image.prediction === store.REJECT_LABEL ? "h2.unknown" : "h2", {}, getPredictionTitle(image.prediction)),
      createElement("p.hint", {}, name),
      labelTexts.length > 0 && createElement("p.labels", {}, labelTexts.join(". ")),
      createScoreGauge(image.score),
    ),
    createClassButtons(id ? "Assign a top class" : "Top known classes", image.top, id && handleKey),
    neighborPanel,
  );
  renderNeighbors(neighborPanel, image, id);
}

export function renderSelectionDetails(ids, handleKey) {
  if (!updateInputs(state.model, ids.join(), state.annotations.missing.size)) return;
  const groups = Map.groupBy(ids, (id) => state.model.images[id].prediction);
  const counts = [...groups].sort((a, b) => b[1].length - a[1].length);
  const summary = counts.map(([label, { length }]) => `${length} ${getPredictionTitle(label)}`).join(", ");
  const shownCount = ids.length > MAX_SELECTION_THUMBNAILS ? MAX_SELECTION_THUMBNAILS - 1 : ids.length;
  const mosaic = createElement(
    "div.mosaic",
    {},
    ids.slice(0, shownCount).map(createThumbnail),
    shownCount < ids.length && createPlaceholder(`+${ids.length - shownCount}`),
  );
  mosaic.style.setProperty("--columns", Math.ceil(Math.sqrt(mosaic.children.length)));
  setChildren(
    $("#details"),
    createElement("div.preview", {}, mosaic),
    createElement(
      "div.prediction",
      {},
      createElement("h2", {}, formatCount(ids.length, "image")),
      createElement("p.hint", {}, `Predicted: ${summary}`),
    ),
    createClassButtons("Assign a top class to all", getTopClasses(ids), handleKey),
  );
}

async function renderNeighbors(panel, image, id) {
  const neighbors = image.neighbors ?? (await store.fetchJson(`images/${id}/neighbors`).catch(() => []));
  setChildren(
    panel,
    createElement("h3", {}, "Nearest training images"),
    neighbors.length ? neighbors.map(createNeighborFigure) : createElement("p.hint", {}, "Not available."),
  );
}

function createScoreGauge(score) {
  const { steps, threshold } = state.model;
  const min = steps[0].threshold;
  const max = steps.at(-1).threshold;
  const toFraction = (value) => (value - min) / (max - min);
  const markers = [createBar("i.rejected", toFraction(threshold)), createBar("i.dot", toFraction(score))];
  const text = `Score ${score.toFixed(2)}, threshold ${threshold.toFixed(2)}`;
  return [createElement("div.gauge", {}, markers), createElement("p.hint", {}, text)];
}

// The buttons are disabled without `handleKey`.
function createClassButtons(title, topClasses, handleKey) {
  const createButton = ([label, probability], rank) =>
    createElement(
      "button",
      { disabled: !handleKey, onclick: () => handleKey(`${rank + 1}`) },
      createBar("i", probability),
      handleKey && createElement("kbd", {}, `${rank + 1}`),
      createElement("span", {}, getClassTitle(label)),
      probability !== null && createElement("small", {}, `${Math.round(100 * probability)}%`),
    );
  return createElement("div.top", {}, createElement("h3", {}, title), topClasses.map(createButton));
}

function createNeighborFigure({ id, label }) {
  const title = getClassTitle(label);
  return createElement("figure", { title }, createImage(getImageUrl(id)), createElement("figcaption", {}, title));
}
