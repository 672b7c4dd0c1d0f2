// The views of the page. A view with `getGroups` shows images: one array of ids per section.

import { getLabel, state } from "./store.js";

const filterUndecided = (ids) => ids.filter((id) => !getLabel(id));
const createQueueGetter = (name) => () => [filterUndecided(state.model.queues[name])];

export const VIEWS = {
  groups: {
    title: "Unknown groups",
    hint: "Clusters of similar unknown images. Name a group as a new class, or reject it.",
    getGroups: () => state.model.queues.groups.map(filterUndecided),
  },
  near: {
    title: "Near the threshold",
    hint: "A diverse subset of the images with scores near the threshold.",
    getGroups: createQueueGetter("near"),
  },
  close: {
    title: "Close calls",
    hint: "Accepted images whose top two classes have similar probabilities.",
    getGroups: createQueueGetter("close"),
  },
  sample: {
    title: "Accepted sample",
    hint: "A random sample of accepted images, since an unknown image can also score high.",
    getGroups: createQueueGetter("sample"),
  },
  suspects: {
    title: "Suspect training images",
    hint: "The out-of-fold prediction contradicts the training label. “Right” keeps the label.",
    emptyText: "No suspect images remain. They appear only if the training images are among the paths.",
    getGroups: createQueueGetter("suspects"),
  },
  all: {
    title: "All undecided",
    hint: "All images without a decision, by ascending score.",
    getGroups: createQueueGetter("all"),
  },
  decided: {
    title: "Decided",
    hint: "The most recent first. A new decision replaces the previous one, and “Right” keeps it.",
    emptyText: "No decisions yet.",
    getGroups: () => {
      const ids = Object.keys(Object.assign({}, state.annotations.labels, ...state.pending.map(({ changes }) => changes)));
      return [ids.filter(getLabel).reverse()];
    },
  },
  changed: {
    title: "Changed predictions",
    hint: "Images for which the new model predicts another class.",
    emptyText: "No prediction changed.",
    getGroups: () => [Object.keys(state.model.report?.previous ?? {})],
  },
  threshold: {
    title: "Threshold",
    hint: "An image that scores below the threshold is unknown. The histogram shows this review’s images.",
  },
  try: {
    title: "Try an image",
    hint: "Predict any image. It is not stored.",
  },
};

export function getCurrentView() {
  const name = location.hash.slice(1);
  return Object.hasOwn(VIEWS, name) ? name : null;
}

export const countImages = (name) => VIEWS[name].getGroups?.().reduce((sum, ids) => sum + ids.length, 0);

// Returns the first non-empty queue after the current view, wrapping around.
export function findNextQueue() {
  const names = Object.keys(VIEWS).slice(0, Object.keys(VIEWS).indexOf("decided"));
  return [...names.slice(names.indexOf(getCurrentView()) + 1), ...names].find(countImages);
}

export function openView(name) {
  if (name !== getCurrentView()) history.pushState(null, "", `#${name}`);
  state.onchange();
}
