// The banner, the save indicator and the placeholder, and the polling that keeps them current.

import { coalesceCalls, DisconnectedError } from "./api.js";
import { $, showToast } from "./dom.js";

const POLL_INTERVAL_MS = { current: 2000, updating: 300, waiting: 1000, failed: 2000 };
const SAVE_STATUS_TEXT = {
  current: "All saved",
  updating: "Saved; updating the tables",
  waiting: "Saved; the tables wait for a run",
  failed: "Saved; the tables are out of date",
};
const DISCONNECTED_TEXT =
  "The server has stopped. Everything shown here is saved. Start histomode review again, and open the new address.";

const warnings = { connection: null, tables: null, source: null };

/** Call `fetchUpdate` periodically. Returns a function that calls it now. */
export function startPolling(fetchUpdate) {
  let timer;
  const schedule = () => {
    clearTimeout(timer);
    timer = setTimeout(poll, POLL_INTERVAL_MS[$("#save-status").dataset.state] ?? POLL_INTERVAL_MS.current);
  };
  const poll = coalesceCalls(() => fetchUpdate().catch(reportError).finally(schedule));
  poll();
  return poll;
}

export function showTableStatus({ state, error }) {
  setWarning("connection", null);
  setWarning("tables", state === "failed" && `Your changes are saved, but the tables are not: ${error}`);
  showSaveStatus(state, SAVE_STATUS_TEXT[state]);
}

/** Run `save`, and resolve to whether it succeeded. A success removes the message of an earlier failure. */
export async function reportSave(save) {
  showSaveStatus("updating", "Saving…");
  try {
    await save();
    if ($("#toast").className === "error") $("#toast").hidden = true;
    return true;
  } catch (error) {
    reportError(error, "Not saved: ");
    return false;
  }
}

export function reportError(error, prefix = "") {
  if (error instanceof DisconnectedError) {
    setWarning("connection", DISCONNECTED_TEXT);
    showSaveStatus("failed", "Not connected");
  }
  if (prefix || !(error instanceof DisconnectedError)) showToast(prefix + error.message, true);
}

export function setWarning(key, text) {
  warnings[key] = text;
  $("#banner").textContent = Object.values(warnings).filter(Boolean).join("\n");
  $("#banner").hidden = !$("#banner").textContent;
}

export function showPlaceholder(text) {
  Object.assign($("#placeholder"), { textContent: text, hidden: !text });
}

function showSaveStatus(state, text) {
  $("#save-status").dataset.state = state;
  if ($("#save-status").textContent !== text) $("#save-status").textContent = text;
}
