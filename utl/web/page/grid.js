// The image grid of a view, with its cursor and selection.

import { $, createElement, createImage, createPlaceholder, formatCount, setChildren } from "./dom.js";
import * as store from "./store.js";
import { findNextQueue, VIEWS } from "./views.js";

const GROUP_PAGE_SIZE = 6;
const IMAGE_PAGE_SIZE = 60;

const { fetchJson, getClassTitle, getLabel, getPredictionTitle, REJECT_LABEL, state } = store;

export const selection = new Set();
export let cursor = null;

let view, model, groups, groupLimit, imageLimits, tiles, sections, isFetchingName;
let visibleIds = []; // in document order

const findGroupIndex = (id) => groups.findIndex((ids) => ids.includes(id));
const getImageLimit = (groupIndex) => imageLimits.get(groupIndex) ?? IMAGE_PAGE_SIZE;
const getVisibleIds = (groupIndex) => groups[groupIndex].slice(0, getImageLimit(groupIndex));
const showMoreGroups = () => (groupLimit += GROUP_PAGE_SIZE);
const showMoreImages = (groupIndex) => imageLimits.set(groupIndex, getImageLimit(groupIndex) + IMAGE_PAGE_SIZE);

// Returns the ids that a decision applies to: the selection, or else the cursor's image.
export function getTargetIds() {
  if (selection.size) return [...selection];
  return cursor ? [cursor] : [];
}

export function setSelection(ids) {
  selection.clear();
  for (const id of ids) selection.add(id);
}

export const createThumbnail = (id) =>
  store.isMissing(id) ? createPlaceholder("File missing") : createImage(store.getImageUrl(id));

export const getSuggestedName = (id) => (view === "groups" && model.suggestedNames.get(findGroupIndex(id))) || "";

export function renderGrid(viewName, handleKey) {
  const hadFocus = $("#grid").contains(document.activeElement);
  if (viewName !== view || state.model !== model) {
    model = state.model;
    tiles = new Map();
    sections = [];
  }
  if (viewName !== view) resetView(viewName);
  groups = VIEWS[view].getGroups?.() ?? [];
  dropRemovedIds();

  const nonEmptyGroups = [...groups.keys()].filter((groupIndex) => groups[groupIndex].length);
  const visibleGroups = nonEmptyGroups.slice(0, groupLimit);
  const hiddenGroupCount = nonEmptyGroups.length - groupLimit;
  visibleIds = visibleGroups.flatMap(getVisibleIds);
  // A new model may have moved the cursor's image beyond the visible pages.
  if (cursor && !visibleIds.includes(cursor)) cursor = visibleIds[0];
  setChildren(
    $("#grid"),
    visibleGroups.map((groupIndex) => renderSection(groupIndex, handleKey)),
    hiddenGroupCount > 0 && createMoreButton(formatCount(hiddenGroupCount, "more group"), showMoreGroups),
    VIEWS[view].getGroups && !nonEmptyGroups.length && createEmptyMessage(),
  );
  if (hadFocus) tiles.get(cursor)?.focus({ preventScroll: true });
  if (view === "groups") fetchNextSuggestedName(visibleGroups);
}

function resetView(viewName) {
  view = viewName;
  cursor = null;
  visibleIds = [];
  groupLimit = GROUP_PAGE_SIZE;
  imageLimits = new Map();
  selection.clear();
  $("main").scrollTop = 0;
}

// Deselects images that left the view, and moves the cursor to the nearest remaining image.
function dropRemovedIds() {
  const ids = new Set(groups.flat());
  for (const id of selection) if (!ids.has(id)) selection.delete(id);
  if (ids.has(cursor)) return;
  const index = Math.max(0, visibleIds.indexOf(cursor));
  const candidates = [...visibleIds.slice(index), ...visibleIds.slice(0, index).reverse()];
  cursor = candidates.find((id) => ids.has(id)) ?? groups.flat()[0] ?? null;
}

function renderSection(groupIndex, handleKey) {
  const hiddenCount = groups[groupIndex].length - getImageLimit(groupIndex);
  const [section, list] = (sections[groupIndex] ??= [
    createElement("section"),
    createElement("div.tiles", { role: "listbox", ariaMultiSelectable: true, ariaLabel: "Images" }),
  ]);
  return setChildren(
    section,
    view === "groups" && createHeading(groupIndex, handleKey),
    setChildren(list, getVisibleIds(groupIndex).map(renderTile)),
    hiddenCount > 0 && createMoreButton(formatCount(hiddenCount, "more image"), () => showMoreImages(groupIndex)),
  );
}

function createHeading(groupIndex, handleKey) {
  const ids = groups[groupIndex];
  const suggestedName = model.suggestedNames.get(groupIndex);
  // If part of the group is selected, its buttons apply to that part.
  const selectedIds = ids.filter((id) => selection.has(id));
  const targetIds = selectedIds.length ? selectedIds : ids;
  const scope = targetIds.length < ids.length ? `${targetIds.length} selected` : "all";
  const createButton = (text, idsToSelect, key) => {
    const onclick = () => {
      setSelection(idsToSelect);
      cursor = idsToSelect[0];
      state.onchange();
      if (key) handleKey(key);
    };
    const disabled = Boolean(key && state.syncError);
    return createElement("button", { onclick, disabled, tabIndex: -1 }, text); // it has a keyboard shortcut
  };
  const buttons = [
    createButton("Select all", ids),
    createButton(`Name ${scope}`, targetIds, "n"),
    createButton(`Reject ${scope}`, targetIds, "x"),
  ];
  return createElement(
    "div.heading",
    {},
    createElement("h3", {}, suggestedName ? `Suggested: ${suggestedName}` : `Group ${groupIndex + 1}`),
    createElement("span.hint", {}, formatCount(ids.length, "image")),
    createElement("div", {}, buttons),
  );
}

function renderTile(id) {
  if (!tiles.has(id)) {
    const children = [createThumbnail(id), createElement("span.checkbox"), createCaption(id)];
    const onclick = (event) => handleTileClick(id, event);
    tiles.set(id, createElement("div.tile", { role: "option", onclick }, children));
  }
  const tile = tiles.get(id);
  tile.dataset.id = id;
  if (tile.classList.contains("missing") !== store.isMissing(id)) {
    tile.classList.toggle("missing");
    tile.firstChild.replaceWith(createThumbnail(id));
  }
  tile.title = store.getImageName(id);
  tile.tabIndex = id === cursor ? 0 : -1;
  tile.ariaSelected = selection.has(id);
  tile.classList.toggle("cursor", id === cursor);
  if (view === "decided" || view === "changed") tile.lastChild.replaceWith(createCaption(id));
  return tile;
}

const createCaption = (id) => createElement("span.caption", {}, createCaptionLines(id));

function createCaptionLines(id) {
  const { prediction, top, training_label: trainingLabel } = model.images[id];
  const createSubtitle = (text) => createElement("small", {}, text);
  const predictionTitle = getPredictionTitle(prediction);
  const title = createElement(prediction === REJECT_LABEL ? "b.unknown" : "b", {}, predictionTitle);
  const label = view === "suspects" ? trainingLabel : getLabel(id);
  if (view === "changed") {
    const previousTitle = getPredictionTitle(model.report.previous[id]);
    return [title, createSubtitle(`was ${previousTitle}`), label && createSubtitle(`decided: ${getClassTitle(label)}`)];
  }
  if (label) return [createElement("b", {}, getClassTitle(label)), createSubtitle(`model: ${predictionTitle}`)];
  if (prediction === REJECT_LABEL) return [title, createSubtitle(`nearest ${getClassTitle(top[0][0])}`)];
  return [title, view === "close" && createSubtitle(`or ${getClassTitle(top[1][0])}`)];
}

function createEmptyMessage() {
  const nextQueue = findNextQueue();
  return createElement(
    "div.empty",
    {},
    createElement("p", {}, VIEWS[view].emptyText ?? "No images remain in this view."),
    nextQueue && createElement("a.button", { href: `#${nextQueue}` }, `Next: ${VIEWS[nextQueue].title}`),
  );
}

function createMoreButton(text, increaseLimit) {
  const onclick = () => {
    increaseLimit();
    state.onchange();
  };
  return createElement("button.more", { onclick, tabIndex: -1 }, text); // the arrow keys also paginate
}

// Fetches one name at a time, as each request runs the server's text encoder.
async function fetchNextSuggestedName(visibleGroups) {
  const { suggestedNames } = model;
  const groupIndex = visibleGroups.find((index) => !suggestedNames.has(index));
  if (isFetchingName || groupIndex === undefined) return;
  isFetchingName = true;
  suggestedNames.set(groupIndex, await fetchJson(`groups/${groupIndex}/guess`).catch(() => null));
  isFetchingName = false;
  state.onchange();
}

function handleTileClick(id, event) {
  if (event.shiftKey) selectRange(cursor, id);
  else if (event.ctrlKey || event.metaKey || event.target.matches(".checkbox")) toggleSelection(id);
  setCursor(id);
}

function selectRange(...endpoints) {
  const [start, end] = endpoints.map((id) => visibleIds.indexOf(id)).sort((a, b) => a - b);
  for (const id of visibleIds.slice(start, end + 1)) selection.add(id);
}

export function toggleSelection(id = cursor) {
  if (id && !selection.delete(id)) selection.add(id);
}

// Selects the cursor's cluster. Other views have unrelated images, so it selects only visible ones.
export function selectGroup() {
  const ids = view === "groups" ? (groups[findGroupIndex(cursor)] ?? []) : visibleIds;
  for (const id of ids) selection.add(id);
}

// Moves the cursor to `id` if it is in this view, and paginates until it is visible.
export function setCursor(id) {
  groups = VIEWS[view].getGroups?.() ?? [];
  const groupIndex = findGroupIndex(id);
  if (groupIndex >= 0) {
    cursor = id;
    while (groups[groupIndex].indexOf(id) >= getImageLimit(groupIndex)) showMoreImages(groupIndex);
    while (groups.slice(0, groupIndex).filter((ids) => ids.length).length >= groupLimit) showMoreGroups();
  }
  state.onchange();
  tiles.get(cursor)?.focus({ preventScroll: true });
  tiles.get(cursor)?.scrollIntoView({ block: "nearest" });
}

// Returns the cursor's position after `ids` are decided: the next other image, or else the last.
export function findNextId(ids) {
  const allIds = groups.flat();
  const decidedIds = new Set(ids);
  const isRemaining = (id) => !decidedIds.has(id);
  return allIds.slice(allIds.indexOf(ids[0])).find(isRemaining) ?? allIds.findLast(isRemaining);
}

export function moveCursor(arrowKey, extendSelection) {
  if (!cursor) return;
  const allIds = groups.flat();
  const step = ["ArrowLeft", "ArrowUp"].includes(arrowKey) ? -1 : 1;
  const isVertical = ["ArrowUp", "ArrowDown"].includes(arrowKey);
  const previousId = cursor;
  const nextId = (isVertical && findIdInAdjacentRow(step)) || allIds[allIds.indexOf(cursor) + step] || cursor;
  setCursor(nextId);
  if (extendSelection) {
    selectRange(previousId, nextId);
    state.onchange();
  }
}

// Returns the horizontally nearest image in the row below (step = 1) or above (step = -1).
function findIdInAdjacentRow(step) {
  const getRect = (id) => tiles.get(id).getBoundingClientRect();
  const { top, left } = getRect(cursor);
  const orderedIds = step > 0 ? visibleIds : visibleIds.toReversed();
  const candidates = orderedIds.filter((id) => (getRect(id).top - top) * step > 1);
  const row = candidates.filter((id) => getRect(id).top === getRect(candidates[0]).top);
  return row.sort((a, b) => Math.abs(getRect(a).left - left) - Math.abs(getRect(b).left - left))[0];
}
