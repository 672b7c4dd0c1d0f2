// This tab's undo and redo stacks. Session storage keeps them across reloads and server restarts.

const MAX_STORED_CHANGES = 10_000; // per stack, to stay within the storage quota

export const editHistory = { undo: [], redo: [] }; // each entry is { title, changes }

let storageKey;

export function loadHistory(listId) {
  storageKey = `history ${listId}`;
  // A duplicated tab inherits the session storage, but the entries belong to the original tab.
  const stored = sessionStorage.getItem(storageKey);
  sessionStorage.removeItem(storageKey);
  Object.assign(editHistory, JSON.parse(stored) ?? { undo: [], redo: [] });
}

function getRecentEntries(entries) {
  let changeCount = 0;
  const isOverLimit = ({ changes }) => (changeCount += Object.keys(changes).length) > MAX_STORED_CHANGES;
  return entries.slice(entries.findLastIndex(isOverLimit) + 1);
}

// The stacks are in the storage only while the page is unloaded.
window.onpagehide = () => {
  const stacks = { undo: getRecentEntries(editHistory.undo), redo: getRecentEntries(editHistory.redo) };
  if (storageKey) sessionStorage.setItem(storageKey, JSON.stringify(stacks));
};
