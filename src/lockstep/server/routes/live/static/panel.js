"use strict";
// One conversation, with its message box.

const FOLLOW_PIXELS = 40; // A reader who has scrolled further from the end than this is left in place.

class Panel {
  root = instantiate("#panel");
  turns = [];
  #cleared = []; // The turns that "New chat" took away.
  #sending = null; // An AbortController, from when a message is queued until its reply ends.
  #box = $("textarea", this.root);
  #page;

  // `page` has `server`, `checkServer()`, `readSettings()` and `onPanelChange()`.
  constructor(page, name) {
    this.#page = page;
    this.root.setAttribute("aria-label", name);
    $(".send", this.root).onclick = () => (this.isBusy ? this.stop() : this.send());
    $(".restore", this.root).onclick = () => this.show(this.#cleared);
    this.#box.oninput = () => this.#fitBox();
    this.#box.onkeydown = (event) => {
      const hasKeyboard = !matchMedia("(pointer: coarse)").matches; // On a phone, Enter is the only line break.
      const sends = event.ctrlKey || event.metaKey || (hasKeyboard && !event.shiftKey);
      if (event.key === "Enter" && sends && !event.isComposing) {
        event.preventDefault();
        this.send();
      }
    };
  }

  get isBusy() {
    return this.#sending !== null;
  }

  get draft() {
    return this.#box.value;
  }

  set draft(text) {
    this.#box.value = text;
    this.#fitBox();
  }

  addSample(title, hint, onChoose) {
    const button = instantiate("#sample");
    $("strong", button).textContent = title;
    $("span", button).textContent = hint;
    button.onclick = onChoose;
    $(".samples", this.root).append(button);
    return button;
  }

  show(turns) {
    this.turns = turns;
    $(".turns", this.root).replaceChildren(...turns.map((turn) => turn.root));
    this.#update();
    this.#scrollToEnd();
  }

  clear() {
    if (this.turns.length) this.#cleared = this.turns;
    this.showError("");
    this.show([]);
  }

  showError(message) {
    $(":scope > .error", this.root).textContent = message;
  }

  // Asks for a message if there is none.
  hasMessage() {
    if (this.draft.trim()) return true;
    this.showError("Write a message first.");
    this.#box.focus();
    return false;
  }

  stop() {
    this.#sending?.abort();
  }

  // Sends the message once `mayStart` resolves to true. Resolves to whether the server finished the reply.
  async send(mayStart = true) {
    if (this.isBusy || !this.hasMessage()) return false;
    const settings = this.#page.readSettings();
    if (!settings) return false;
    const history = settings.chat ? this.turns.flatMap((earlier) => earlier.messages) : [];
    const turn = new Turn(this.draft);
    this.draft = "";
    this.showError("");
    this.#sending = new AbortController();
    const signal = this.#sending.signal;
    this.show([...this.turns, turn]);

    try {
      if (!(await unlessAborted(mayStart, signal))) return false;
      turn.model = (await unlessAborted(this.#page.checkServer(), signal)).model;
      await this.#receive(turn, { prompt: turn.prompt, history, ...settings }, signal);
      return true;
    } catch (error) {
      if (!signal.aborted) this.#page.checkServer().catch(() => {}); // It shows what it finds.
      if (turn.numTokens) {
        this.#following(() => turn.end(signal.aborted ? "Stopped." : `Cut off: ${error.message}`));
      } else if (!signal.aborted && error.status !== 401) { // The form for the key explains a 401.
        this.showError(`Not sent: ${error.message}`);
      }
      return false;
    } finally {
      this.#sending = null;
      if (!turn.numTokens) this.#takeBack(turn);
      this.#update();
    }
  }

  async #receive(turn, body, signal) {
    let last = null;
    for await (const event of this.#page.server.reply(body, signal)) {
      this.#following(() => turn.add(event.steps));
      last = event;
    }
    if (last.finish_reason === "abort") throw new ServerError("The server aborted the reply.");
    const notes = [];
    if (last.finish_reason === "length") {
      const limit = turn.numTokens < body.max_tokens ? "the model's context" : `${turn.numTokens} tokens`;
      notes.push(`Reached the limit of ${limit}.`);
    }
    if (last.dropped_tokens) notes.push(`${last.dropped_tokens} tokens of the conversation were left out to fit.`);
    this.#following(() => turn.end(notes.join(" ")));
  }

  // A message that got no reply returns to the box, ahead of whatever has been typed since.
  #takeBack(turn) {
    this.draft = this.draft ? `${turn.prompt}\n${this.draft}` : turn.prompt;
    this.show(this.turns.filter((other) => other !== turn));
  }

  #update() {
    $(".welcome", this.root).hidden = this.turns.length > 0;
    $(".restore", this.root).hidden = !this.#cleared.length;
    $(".send", this.root).textContent = this.isBusy ? "Stop" : "Send";
    this.#page.onPanelChange();
  }

  #following(change) {
    const { scrollHeight, scrollTop, clientHeight } = $(".scroller", this.root);
    change();
    if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS) this.#scrollToEnd();
  }

  #scrollToEnd() {
    const scroller = $(".scroller", this.root);
    scroller.scrollTop = this.turns.length ? scroller.scrollHeight : 0;
  }

  #fitBox() {
    const box = this.#box;
    box.style.height = "";
    const borders = box.offsetHeight - box.clientHeight;
    if (box.scrollHeight) box.style.height = `${box.scrollHeight + borders}px`; // A hidden box has no height.
  }
}

function unlessAborted(promise, signal) {
  const aborted = new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
  return Promise.race([promise, aborted]);
}
