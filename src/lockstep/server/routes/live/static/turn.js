"use strict";
// One message and its reply. Text from the user, the model or the server enters the page only as text nodes.

const MAX_COLUMNS = 256;

const $ = (selector, root = document) => root.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const instantiate = (template) => $(template).content.firstElementChild.cloneNode(true);

class Turn {
  root = instantiate("#turn");
  #totals = { tokens: 0, timedTokens: 0, seconds: 0, passes: 0, drafts: 0, accepted: 0, window: 1 };
  #foldsItself = true; // Until the reader folds or unfolds the reasoning.

  constructor(prompt) {
    this.prompt = prompt;
    this.steps = [];
    this.note = "Cut off: the page was closed during this reply.";
    this.root.setAttribute("aria-busy", true);
    $(".prompt", this.root).textContent = prompt;
    $(".reasoning summary", this.root).addEventListener("click", () => (this.#foldsItself = false));
    this.#showTotals();
  }

  static fromJSON({ prompt, model, steps, note }) {
    const turn = new Turn(prompt);
    turn.model = model;
    turn.add(steps);
    turn.end(note);
    return turn;
  }

  toJSON() {
    return { prompt: this.prompt, model: this.model, steps: this.steps, note: this.note };
  }

  get model() {
    return $(".model", this.root).textContent;
  }

  set model(name) {
    $(".model", this.root).textContent = name;
  }

  get numTokens() {
    return this.#totals.tokens;
  }

  // The turn as the model sees it later, without the reasoning.
  get messages() {
    return [
      { role: "user", content: this.prompt },
      { role: "assistant", content: $(".reply", this.root).textContent },
    ];
  }

  add(steps) {
    for (const step of steps) {
      this.steps.push(step);
      this.#addText(step);
      if (step.num_tokens) this.#addPass(step);
    }
    this.#showTotals();
  }

  // `note` says how the reply ended, unless the model itself ended it.
  end(note) {
    this.note = note;
    $(".ending", this.root).textContent = note;
    this.root.setAttribute("aria-busy", false);
  }

  #addText(step) {
    const reasoning = $(".reasoning", this.root);
    if (appendText($("div", reasoning), step.reasoning_accepted, step.reasoning_drawn)) {
      reasoning.hidden = false;
      if (this.#foldsItself) reasoning.open = true;
    }
    if (appendText($(".reply", this.root), step.accepted, step.drawn) && this.#foldsItself) reasoning.open = false;
  }

  #addPass(step) {
    const totals = this.#totals;
    if (totals.tokens) { // The first step's time is the prompt's.
      totals.timedTokens += step.num_tokens;
      totals.seconds += step.seconds;
    }
    totals.tokens += step.num_tokens;
    totals.passes += step.verified ? 1 : 0;
    totals.drafts += step.num_drafts;
    totals.accepted += step.num_accepted;
    totals.window = Math.max(totals.window, step.num_drafts + 1);

    const column = make("div", { title: `${step.num_accepted} of ${step.num_drafts} drafts accepted` });
    column.append(make("i", { className: "drawn" }));
    for (let draft = 0; draft < step.num_drafts; draft++) {
      column.append(make("i", { className: draft < step.num_accepted ? "accepted" : "" }));
    }
    const passes = $(".passes", this.root);
    passes.append(column);
    if (passes.childElementCount > MAX_COLUMNS) passes.firstChild.remove();
  }

  #showTotals() {
    const { tokens, timedTokens, seconds, passes, drafts, accepted, window } = this.#totals;
    const show = (selector, value, digits) => {
      $(selector, this.root).textContent = Number.isFinite(value) ? value.toFixed(digits) : "–";
    };
    const speed = timedTokens / seconds;
    show(".speed", speed, speed < 100 ? 1 : 0);
    show(".length", 1 + accepted / passes, 2);
    show(".depth", drafts / passes, 1);
    show(".tokens", tokens, 0);
    $(".figures", this.root).hidden = !tokens;
    const chart = $(".passes", this.root);
    chart.classList.toggle("dense", chart.childElementCount > MAX_COLUMNS / 4);
    chart.style.setProperty("--window", window);
    chart.setAttribute("aria-label", `${accepted} of ${drafts} drafts were accepted`);
  }
}

// Returns whether there was any text.
function appendText(element, accepted, drawn) {
  if (accepted) element.append(make("mark", { textContent: accepted }));
  if (drawn) element.append(drawn);
  return Boolean(accepted || drawn);
}
