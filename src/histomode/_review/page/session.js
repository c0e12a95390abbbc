// One open image: its server state and the components that show it.

import { coalesceCalls, createQueue, getJson, postJson } from "./api.js";
import { Display } from "./display.js";
import { ObjectLayer } from "./objects.js";
import { showMetadata, showPlane, showState } from "./panel.js";
import { reportError, reportSave } from "./status.js";

export class ImageSession {
  metadata = null;
  state = null;
  display = null;
  objects = null;
  #isOpen = true;
  #enqueue = createQueue(); // An older response must not overwrite a newer one.

  /** `page` has the shared components and the callbacks of main.js. */
  constructor(id, page) {
    Object.assign(this, { id, page });
  }

  async open() {
    const { id, page } = this;
    const metadata = await getJson(`images/${id}/metadata`);
    if (!this.#isOpen) return;
    showMetadata((this.metadata = metadata));
    const display = (this.display = new Display(id, metadata, page.viewer));
    const refreshPlane = coalesceCalls(() => this.#fetchPlane().catch(reportError));
    display.addEventListener("plane", refreshPlane);
    await display.open();
    if (!this.#isOpen) return;
    const sendCommand = (command) => this.sendCommand(command);
    if (metadata.is_editable) this.objects = new ObjectLayer({ ...page, id, metadata, display, sendCommand });
    await this.refreshState();
  }

  close() {
    this.#isOpen = false;
    this.page.tools.target = null;
    this.page.overlay.clear();
    this.objects?.close();
    this.display?.close();
  }

  /** Fetch changes made by another tab, another server or a run. */
  refreshState() {
    return this.#enqueue(async () => this.#applyState(await getJson(`images/${this.id}/state`)));
  }

  /** Show the effect of `command` after the server has saved it. Resolves to whether it succeeded. */
  sendCommand(command) {
    const save = async () => {
      const expected = { revision: this.state.revision, result_id: this.metadata.result_id };
      const { edit, ...state } = await postJson(`images/${this.id}/edits`, { ...expected, ...command });
      await this.#applyState(state);
      if (edit && this.#isOpen) this.objects?.revealEdit(edit, command.action);
    };
    return this.#enqueue(() => reportSave(save).finally(() => void this.page.pollRun()));
  }

  async #fetchPlane() {
    const plane = this.#isOpen && (await getJson(`images/${this.id}/plane`, this.display.query));
    if (!this.#isOpen) return;
    this.page.overlay.setRoi(plane.roi);
    if (!this.metadata.is_editable) showPlane(plane);
  }

  async #applyState(state) {
    const { page, objects } = this;
    const isSame = JSON.stringify(state) === JSON.stringify(this.state);
    this.state = state;
    const { count = null, edit_count, is_reviewed, revision } = state;
    page.list.updateImage(this.id, { count, edit_count, is_reviewed });
    if (!this.#isOpen || isSame) return;
    if (state.result_id !== this.metadata.result_id) return page.reopenImage();
    const target = state.is_locked ? null : objects;
    if (page.tools.target !== target) Object.assign(page.tools, { target }).selectTool();
    showState(this.metadata, state, page.list.findImage(this.id)?.cohort_notes ?? [], {
      revealEdit: (edit) => objects.revealEdit(edit),
      goToHotSpot: (index) => objects.goToHotSpot(index),
      goToRegion: (box) => page.viewer.showBox(box),
      // The index refers to this revision, not to the one that is current when the request is sent.
      discardEdit: (index) => this.sendCommand({ action: "discard", index, revision }),
    });
    await objects?.showState(state);
  }
}
