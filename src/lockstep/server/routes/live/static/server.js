"use strict";
// Talking to the server. Paths are relative, so the page also works behind a proxy's prefix.

const ANSWER_TIMEOUT_MS = 15000;
const GONE = "The server is not answering.";

class ServerError extends Error {
  // `status` is 0 if no answer came from the server itself.
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

class Server {
  key = ""; // It is never stored.

  // What the server runs: its model, its fingerprint and its speculation.
  async describe() {
    const response = await this.#request("server_info", { signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS) });
    const info = await response.json().catch(() => ({}));
    if (!info.served_model_name) throw new ServerError(GONE);
    return {
      model: info.served_model_name,
      speculation: info.speculative_algorithm,
      fingerprint: info.system_fingerprint,
      version: info.version,
    };
  }

  // The events of one reply, up to the one that finishes it.
  async *reply(body, signal) {
    const response = await this.#request("live", { method: "POST", body: JSON.stringify(body), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    while (true) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new ServerError("The connection to the server broke.");
      const frames = (pending + value).split("\n\n");
      pending = frames.pop();
      for (const frame of frames) {
        if (frame === "data: [DONE]") return;
        if (!frame.startsWith("data: ")) continue; // A keep-alive.
        const event = JSON.parse(frame.slice("data: ".length));
        if (event.error) throw new ServerError(event.error.message, 500);
        yield event;
      }
    }
  }

  async #request(path, options) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${asHeaderBytes(this.key)}`;
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => null);
    if (!response) throw new ServerError(GONE);
    if (response.ok) return response;
    if (response.status === 401) throw new ServerError("The server needs its API key.", 401);
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? body?.message;
    if (message) throw new ServerError(message, response.status);
    // A proxy has answered in the server's place.
    throw new ServerError(response.status >= 500 ? GONE : `The request was refused with HTTP ${response.status}.`);
  }
}

// A header holds one byte in each character, and the server compares a key's UTF-8. No key has a control character.
function asHeaderBytes(text) {
  const printable = text.replace(/\p{Cc}/gu, "\ufffd");
  return Array.from(new TextEncoder().encode(printable), (byte) => String.fromCharCode(byte)).join("");
}
