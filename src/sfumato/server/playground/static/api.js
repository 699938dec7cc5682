// Talks to the server that served the page, and asks for its key if it wants one.

let key = null;

export async function modelInfo() {
  return (await (await request("v1/models")).json()).data[0];
}

/** Yields the events of one run. Aborting `signal` hangs up, which stops the work. */
export async function* events(body, signal) {
  const response = await request("playground/run", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let finished = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) break;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error.message);
      finished = event.type === "done";
      yield event;
    }
  }
  if (!finished) throw new Error("The connection was lost before the reply ended.");
}

async function request(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      options.signal?.throwIfAborted();
      throw new Error("The server does not answer. Is sfumato serve still running?");
    });
    if (response.ok) {
      document.dispatchEvent(new Event("answered"));
      return response;
    }
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    key = await askForKey(key !== null);
    if (key === null) throw new Error("This server needs its API key.");
  }
}

function askForKey(refused) {
  const dialog = document.getElementById("key");
  const input = dialog.querySelector("input");
  dialog.querySelector(".error").hidden = !refused;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    // A header holds bytes, and fetch takes one for each character.
    const typed = () => String.fromCharCode(...new TextEncoder().encode(input.value.trim()));
    const closed = () => {
      resolve(dialog.returnValue === "use" ? typed() : null);
      input.value = "";
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}
