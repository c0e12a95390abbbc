// The list of the run's images.

import { $, createSvgElement, formatCount, html } from "./dom.js";

const isUnreviewed = (image) => !image.is_reviewed && !image.is_failed;

export class ImageList {
  images = [];
  currentId = null;
  #rows = new Map();

  /** `doneLabel` is the word for an image whose `is_reviewed` is set. */
  constructor(onSelect, doneLabel) {
    Object.assign(this, { onSelect, doneLabel });
    $("#filter").oninput = () => this.#applyFilter();
    $("#filter").onkeydown = ({ key, target }) => {
      if (key === "Escape") target.value = "";
      this.#applyFilter();
    };
  }

  /** Return the image in the URL, or else the first that is left to do. */
  findInitial() {
    return this.findImage(location.hash.slice(1)) ?? this.images.find(isUnreviewed) ?? this.images[0];
  }

  openUnreviewed() {
    return this.openNext(1, isUnreviewed) ?? this.openNext(-1, isUnreviewed);
  }

  findImage(id) {
    return this.images.find((image) => image.id === id);
  }

  /** Replace the list. A count that is being recomputed keeps its previous value. */
  setImages(images) {
    const previous = new Map(this.images.map((image) => [image.id, image]));
    this.images = images.map((image) =>
      image.edit_count && image.count === null
        ? { ...image, count: previous.get(image.id)?.count ?? null }
        : image,
    );
    const isSameSet =
      images.length === previous.size && [...previous.keys()].every((id, n) => id === images[n].id);
    if (!isSameSet) {
      this.#rows = new Map(images.map(({ id }) => [id, html.li()]));
      $("#images").replaceChildren(...this.#rows.values());
    }
    for (const image of this.images) {
      if (!isSameSet || JSON.stringify(image) !== JSON.stringify(previous.get(image.id)))
        this.#renderRow(image);
    }
    $("#filter").hidden = images.length < 2;
    this.#applyFilter();
    this.#showProgress();
  }

  updateImage(id, changes) {
    const image = this.findImage(id);
    if (!image) return;
    this.#renderRow(Object.assign(image, changes));
    this.#showProgress();
  }

  setCurrent(id) {
    const previous = this.currentId;
    this.currentId = id;
    for (const changed of [previous, id]) this.updateImage(changed, {});
    this.#rows.get(id)?.scrollIntoView({ block: "nearest" });
  }

  /** Open the nearest visible image in `direction` that satisfies `predicate`, and return it. */
  openNext(direction, predicate = () => true) {
    const index = this.images.findIndex((image) => image.id === this.currentId);
    const candidates = direction > 0 ? this.images.slice(index + 1) : this.images.slice(0, index).reverse();
    const next = candidates.find((image) => !this.#rows.get(image.id).hidden && predicate(image));
    if (next) this.onSelect(next.id);
    return next;
  }

  #renderRow(image) {
    const details = [image.patient, image.edit_count && formatCount(image.edit_count, "edit")].filter(
      Boolean,
    );
    if (image.count === null && !image.is_failed && !image.edit_count) details.push(image.summary_line);
    const notes =
      image.notes.length && (image.is_failed ? "Failed" : formatCount(image.notes.length, "note"));
    const button = html.button(
      {
        className: image.is_failed ? "failed" : image.is_reviewed ? "reviewed" : "",
        title: [image.name, image.summary_line, ...image.notes].filter(Boolean).join("\n"),
        ariaCurrent: String(image.id === this.currentId),
        tabIndex: image.id === this.currentId ? 0 : -1,
        onclick: () => this.onSelect(image.id),
      },
      html.span(
        { className: "check" },
        createSvgElement("svg", {}, createSvgElement("use", { href: "#i-check" })),
      ),
      html.b({}, image.name),
      html.span({}, image.count?.toLocaleString("en")),
      html.small(
        {},
        notes && html.span({ className: image.is_failed ? "" : "has-notes" }, notes),
        notes && details.length && " · ",
        details.join(" · ") || (!notes && `${image.is_reviewed ? "" : "not "}${this.doneLabel}`),
      ),
    );
    this.#rows.get(image.id).replaceChildren(button);
  }

  #applyFilter() {
    const query = $("#filter").value.toLowerCase();
    for (const { id, name, patient, notes } of this.images) {
      this.#rows.get(id).hidden = ![name, patient, ...notes].join("\n").toLowerCase().includes(query);
    }
  }

  #showProgress() {
    const finished = this.images.filter((image) => !image.is_failed);
    const reviewedCount = finished.filter((image) => image.is_reviewed).length;
    const failedCount = this.images.length - finished.length;
    $("#progress-text").textContent =
      `${reviewedCount} of ${finished.length} ${this.doneLabel}${failedCount ? `, ${failedCount} failed` : ""}`;
    Object.assign($("#progress"), { max: finished.length || 1, value: reviewedCount });
  }
}
