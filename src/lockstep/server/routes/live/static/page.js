"use strict";
// The page as a whole: its panels, the server's state, and what survives a reload.

// The first two have replies that repeat their prompts, so that even n-gram lookup can draft them.
const SAMPLES = {
  spelling: {
    title: "Fix the spelling",
    hint: "The reply repeats the text, so most drafts are accepted.",
    prompt: "Fix the spelling and repeat the text:\n\nThe library opens at nine in the morning and closs at six in the " +
      "evening. Members may borrow up to five books for three weeks, and may renew them twice at the front desk.",
  },
  code: {
    title: "Edit some code",
    hint: "The lines that stay the same come several tokens at a time.",
    prompt: `Add a line that prints the age:

def describe(user):
    print("Name:", user.name)
    print("Email:", user.email)
    print("City:", user.city)
    print("Phone:", user.phone)`,
  },
  poem: {
    title: "Write a poem",
    hint: "New text is hard to guess, so few drafts are accepted.",
    prompt: "Write a four-line poem about the sea.",
  },
};
const POLL_MS = 3000;
const STORAGE_KEY = `lockstep ${location.pathname}`;
const STORAGE_VERSION = 1;

class Page {
  server = new Server();
  #panels = [];
  #known = null; // What the server last said of itself.
  #numChecks = 0;
  #comparisonSample;

  constructor() {
    this.#panels = [new Panel(this, "Conversation"), new Panel(this, "Second conversation")];
    $("main").append(...this.#panels.map((panel) => panel.root));
    this.#addSamples();
    this.#listen();
    this.#restore();
    this.#poll();
  }

  // Shows the server's state. Resolves to its description, or rejects if it cannot be used.
  async checkServer() {
    const number = ++this.#numChecks; // An answer that a later check has overtaken is not shown.
    try {
      const description = await this.server.describe();
      if (number === this.#numChecks) this.#showServer(description);
      return description;
    } catch (error) {
      if (number === this.#numChecks) this.#showTrouble(error);
      throw error;
    }
  }

  // Null, after pointing the field out, if one is invalid.
  readSettings() {
    const form = $("#settings form");
    if (!form.checkValidity()) {
      $("#settings").open = true;
      form.reportValidity();
      return null;
    }
    return {
      chat: $("#chat").checked,
      thinking: JSON.parse($("#thinking").value),
      temperature: $("#temperature").valueAsNumber,
      max_tokens: $("#max-tokens").valueAsNumber,
    };
  }

  onPanelChange() {
    const isBusy = this.#panels.some((panel) => panel.isBusy);
    for (const button of ["#both", "#compare", "#new-chat"]) $(button).disabled = isBusy;
  }

  get #isComparing() {
    return document.body.classList.contains("comparing");
  }

  #compare(isComparing) {
    document.body.classList.toggle("comparing", isComparing);
    $("#compare").setAttribute("aria-pressed", isComparing);
    $("#both").hidden = !isComparing;
    this.#comparisonSample.hidden = isComparing;
    this.#panels[1].root.hidden = !isComparing;
  }

  #sendBoth() {
    const [first, second] = this.#panels;
    if (first.hasMessage() && second.hasMessage()) second.send(first.send());
  }

  #addSamples() {
    // A sample goes into the box to be sent. What was typed there comes back afterwards.
    const sendSample = (panel, sample, mayStart) => {
      const typed = panel.draft;
      panel.draft = sample.prompt;
      const finished = panel.send(mayStart);
      if (typed) panel.draft = typed;
      return finished;
    };
    for (const panel of this.#panels) {
      for (const sample of Object.values(SAMPLES)) panel.addSample(sample.title, sample.hint, () => sendSample(panel, sample));
    }
    const [first, second] = this.#panels;
    this.#comparisonSample = first.addSample("Compare two replies", "The spelling and the poem, side by side.", () => {
      this.#compare(true);
      sendSample(second, SAMPLES.poem, sendSample(first, SAMPLES.spelling));
    });
  }

  #listen() {
    $("#both").onclick = () => this.#sendBoth();
    $("#compare").onclick = () => this.#compare(!this.#isComparing);
    $("#new-chat").onclick = () => {
      for (const panel of this.#panels) if (!panel.root.hidden) panel.clear();
      $("#change").textContent = "";
    };
    $("#tint").onchange = () => document.body.classList.toggle("untinted", !$("#tint").checked);
    $("#login").onsubmit = (event) => {
      event.preventDefault();
      this.server.key = $("#key").value.trim();
      $("#refusal").textContent = "";
      this.checkServer().catch(() => {});
    };
    const settings = $("#settings");
    addEventListener("pointerdown", (event) => (settings.open &&= settings.contains(event.target)));
    addEventListener("keydown", (event) => (settings.open &&= event.key !== "Escape"));
    document.addEventListener("visibilitychange", () => document.hidden && this.#save());
    addEventListener("pagehide", () => this.#save());
  }

  async #poll() {
    if (!document.hidden) await this.checkServer().catch(() => {});
    setTimeout(() => this.#poll(), POLL_MS);
  }

  #showServer(description) {
    const speculation = description.speculation ?? "no speculation: start with --speculative-algorithm to see drafts";
    $("#server").textContent = `${description.model} · ${speculation}`;
    $("#server").className = "ready";
    $("#problem").textContent = "";
    $("#refusal").textContent = "";
    $("#login").hidden = true;
    const change = this.#known && describeChange(this.#known, description);
    if (change) $("#change").textContent = `The server has changed: ${change}`;
    this.#known = description;
  }

  #showTrouble(error) {
    const needsKey = error.status === 401;
    $("#server").textContent = needsKey ? "Locked" : "Not available";
    $("#server").className = "";
    announce($("#problem"), needsKey ? "" : `${asSentence(error.message)} This page keeps trying.`);
    announce($("#refusal"), needsKey && this.server.key ? "The server refused that key." : "");
    if (needsKey && $("#login").hidden) {
      $("#login").hidden = false;
      $("#key").focus();
    }
  }

  // The browser keeps the conversations for this tab alone, and forgets them when it is closed.
  #save() {
    const panels = this.#panels.map((panel) => ({ turns: panel.turns, draft: panel.draft }));
    const state = { version: STORAGE_VERSION, server: this.#known, isComparing: this.#isComparing, panels };
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
    } catch {
      $("#change").textContent = "The browser cannot store this conversation, so a reload will lose its latest turns.";
    }
  }

  #restore() {
    let state = null;
    try {
      state = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    } catch {
      // The browser forbids storage, which `#save` reports.
    }
    if (state?.version !== STORAGE_VERSION) return this.#compare(false);
    this.#known = state.server;
    this.#compare(state.isComparing);
    state.panels.forEach(({ turns, draft }, index) => {
      this.#panels[index].show(turns.map(Turn.fromJSON));
      this.#panels[index].draft = draft;
    });
  }
}

function describeChange(before, now) {
  if (before.model !== now.model) return `it serves ${now.model} in place of ${before.model}.`;
  if (before.version !== now.version) return `it now runs Lockstep ${now.version}. Reload this page.`;
  if (before.fingerprint !== now.fingerprint) return "its weights, device or number formats differ, and so may its replies.";
  if (before.speculation !== now.speculation) return `its speculation is now ${now.speculation ?? "off"}.`;
  return null;
}

// A screen reader speaks an alert whenever its text is set, even to the same words.
function announce(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function asSentence(message) {
  return message[0].toUpperCase() + message.slice(1).replace(/\.?$/, ".");
}

new Page();
