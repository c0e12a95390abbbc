// The side panel: the statistics, notes and charts of the open image.

import { $, createSvgElement, createSwatch, fillSection, formatCount, html, toSentence } from "./dom.js";

const CONTROLS = ["#tools", "#history", "#density", "#distinct-colours", "#legend"];

export function clearPanel(image) {
  for (const element of document.querySelectorAll(`#panel > section, ${CONTROLS}`)) element.hidden = true;
  $("#name").textContent = $("#name").title = image?.name ?? "";
  $("#patient").textContent = image?.patient ? `Patient ${image.patient}` : "";
  $("#hint").textContent = "";
  showReviewed(false, true);
}

export function showMetadata(metadata) {
  for (const selector of [...CONTROLS, "#totals"]) $(selector).hidden = !metadata.is_editable;
  for (const button of $("#tools").children) button.hidden = !metadata.tools?.includes(button.dataset.tool);
  const hasClasses = !$("[data-tool=classify]").hidden;
  for (const element of document.querySelectorAll(".marker-class")) element.hidden = !hasClasses;
  $("#legend .counted").lastChild.textContent = hasClasses ? "Negative" : "Counted";
  $("#low-confidence").hidden = !metadata.has_confidence;
  $("#density").hidden = !metadata.has_density;
  $("#overlay-name").textContent = toSentence(metadata.overlay).slice(0, -1);
  $("#hint").textContent = "Drag to pan and scroll to zoom.";
  $("#classes").hidden = metadata.overlay === "outlines";
  $("#classes h2").textContent = metadata.overlay === "classes" ? "Classes" : "Smoothed image";
}

export function showPlane({ classes, chart }) {
  const rows = classes
    .filter(({ size }) => size)
    .map(({ name, colour, size }) => html.li({}, createSwatch(colour), name, html.b({}, size)));
  $("#classes ul").replaceChildren(...rows);
  fillSection("#charts", "div", chart ? [decodeChart(chart)] : []);
}

export function showState(metadata, state, cohortNotes, actions) {
  const notes = [...state.notes, ...cohortNotes].map((note) => html.li({}, note));
  fillSection("#notes", "ul", notes);
  $("#panel").classList.toggle("stale", !state.is_up_to_date);
  showStatistics(state);
  showReviewed(state.is_reviewed, state.is_locked);
  if (!metadata.is_editable) return;
  showTotals(metadata, state);
  $("#undo").disabled = !state.can_undo || state.is_locked;
  $("#redo").disabled = !state.can_redo || state.is_locked;
  for (const button of $("#tools").children) button.disabled = state.is_locked;
  const unapplied = state.unapplied.map((edit) => createUnappliedRow(edit, actions));
  fillSection("#unapplied", "ul", unapplied);
  const spots = state.hot_spots.map(({ count }, index) =>
    html.button(
      { onclick: () => actions.goToHotSpot(index) },
      `Hot spot ${index + 1}`,
      html.b({}, `${count}`),
    ),
  );
  fillSection("#hot-spots", "div", spots);
  const regions = state.regions.rows.map(({ name, box, values }) => [
    html.button({ onclick: () => actions.goToRegion(box), disabled: !box }, name),
    ...values.map((value) => html.td({ className: "deferred" }, value)),
  ]);
  fillTable("#regions", ["Regions", ...state.regions.columns], regions);
  fillSection("#charts", "div", state.chart ? [decodeChart(state.chart)] : []);
}

export function showReviewed(isReviewed, isDisabled, labels = ["Mark as reviewed", "Reviewed"]) {
  Object.assign($("#reviewed"), { ariaPressed: String(isReviewed), disabled: isDisabled });
  $("#reviewed span").textContent = labels[+isReviewed];
}

function showTotals(metadata, { count, density, edit_count: editCount, positive_count: positiveCount }) {
  const frameCount = metadata.image.sizes.T;
  $("#count").value = count.toLocaleString("en");
  $("#count-unit").textContent =
    metadata.nouns[+(count !== 1)] + (frameCount ? ` in ${frameCount} frames` : "");
  const digits = density < 1e4 ? 1 : 0;
  const fixed = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  const format = density < 10 ? { maximumSignificantDigits: 3 } : fixed;
  $("#live-density").value = density?.toLocaleString("en", format) ?? "–";
  $("#density-unit").textContent = metadata.density_unit;
  $("#positive-count").value = positiveCount?.toLocaleString("en") ?? "";
  $("#positive-fraction").value = count ? `${((100 * positiveCount) / count).toFixed(1)}%` : "–";
  $("#automatic").textContent = editCount
    ? `After ${formatCount(editCount, "edit")}. The automatic count is ${metadata.count.toLocaleString("en")}.`
    : "The automatic count, with no edits.";
}

function createUnappliedRow(edit, { revealEdit, discardEdit }) {
  // After the first click of a double click, the next row's button moves under the pointer.
  const onDiscard = ({ detail }) => detail < 2 && discardEdit(edit.index);
  return html.li(
    {},
    html.p({}, toSentence(`${edit.action}: ${edit.error}`)),
    html.button({ onclick: () => revealEdit(edit) }, "Show"),
    html.button({ onclick: onDiscard }, "Discard"),
  );
}

function showStatistics({ statistics, protocols, edit_count: editCount }) {
  const rows = statistics.map(([name, automatic, corrected]) => [
    name,
    html.td({}, automatic),
    editCount && html.td({ className: corrected === automatic ? "deferred" : "deferred changed" }, corrected),
  ]);
  fillTable("#statistics", editCount ? ["Statistics", "Automatic", "Corrected"] : ["Statistics", ""], rows);
  $("#protocols").replaceChildren(...protocols.map((text) => html.p({}, toSentence(text))));
}

/** Each row is its heading followed by its cell elements. */
function fillTable(section, headings, rows) {
  const head = html.thead({}, html.tr({}, ...headings.map((text) => html.th({}, text))));
  const body = html.tbody({}, ...rows.map(([name, ...cells]) => html.tr({}, html.th({}, name), ...cells)));
  fillSection(section, "table", rows.length ? [head, body] : []);
}

/** Build a chart from nested [tag, attributes, ...children]. */
function decodeChart(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...nodes] = node;
  const children = nodes.map(decodeChart);
  if (["svg", "path", "text", "image"].includes(tag)) return createSvgElement(tag, attributes, ...children);
  return html[tag]({ className: attributes.class ?? "", style: attributes.style ?? "" }, ...children);
}
