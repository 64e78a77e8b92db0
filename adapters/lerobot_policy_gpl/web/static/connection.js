// The websocket to the server. Each request gets one reply, in order.

export const INVALID_TOKEN_CODE = 4401;
const REPLY_TIMEOUT_MS = 10_000;

/** The connection has closed. `code` is the websocket's close code, if it has one. */
export class ConnectionError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export class Connection {
  #socket;
  #pendingReplies = [];
  #closeError = null;

  /** Connect and authenticate, and return the server's description of its run. */
  async open(token) {
    const url = new URL("socket", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#socket = new WebSocket(url);
    this.#socket.onopen = () => this.#socket.send(token);
    this.#socket.onmessage = (event) => this.#pendingReplies.shift()?.resolve(JSON.parse(event.data));
    this.#socket.onclose = (event) => this.#rejectReplies(new ConnectionError(event.reason, event.code));
    return this.#waitForReply();
  }

  /** Return the reply to `request`, or throw a `ConnectionError`. */
  async sendRequest(request) {
    if (this.#closeError) throw this.#closeError;
    this.#socket.send(JSON.stringify(request));
    return this.#waitForReply();
  }

  close() {
    this.#socket.close();
    this.#rejectReplies(new ConnectionError(""));
  }

  async #waitForReply() {
    // A lost network closes no socket, and the page must not present a frozen image as live.
    const timer = setTimeout(() => this.close(), REPLY_TIMEOUT_MS);
    try {
      return await new Promise((resolve, reject) => this.#pendingReplies.push({ resolve, reject }));
    } finally {
      clearTimeout(timer);
    }
  }

  #rejectReplies(error) {
    this.#closeError ??= error;
    for (const { reject } of this.#pendingReplies.splice(0)) reject(error);
  }
}
