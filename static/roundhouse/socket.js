// A socket that reconnects by itself. The hub sends one message each time the page says that it is ready.

export function listen(path, { pause, ready = () => "", receive }) {
  const offline = document.getElementById("offline");
  let failures = 0;
  const connect = () => {
    const socket = new WebSocket(location.origin.replace("http", "ws") + path);
    const ask = () => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(ready()));
    socket.onopen = ask;
    socket.onmessage = async (event) => {
      failures = 0;
      offline.hidden = true;
      try {
        await receive(JSON.parse(event.data));
      } finally {
        setTimeout(ask, pause);
      }
    };
    socket.onclose = (event) => {
      // Signed out. If that came with a new password, a new cookie is on its way.
      if (event.code === 4401) return void setTimeout(() => location.reload(), 1000);
      offline.hidden = ++failures < 3;
      setTimeout(connect, Math.min(500 * failures, 5000));
    };
  };
  connect();
}

// What is at an address, as "text" or "json". Null if the hub is away or refuses, or the reader is leaving the page.
export const read = (address, kind) =>
  fetch(address).then((response) => (response.ok && !response.redirected ? response[kind]() : null)).catch(() => null);

const drawn = new WeakMap();

// Replaces a part of the page, and keeps what the reader has opened, ticked, typed, copied or focused in it.
export function redraw(part, html) {
  if (drawn.get(part) === html) return;
  drawn.set(part, html);
  const focused = part.contains(document.activeElement) && document.activeElement.id;
  const kept = [...part.querySelectorAll("details[id], input[id], select[id], [data-copy][id]")];
  part.innerHTML = html;
  for (const old of kept) {
    const fresh = document.getElementById(old.id);
    for (const name of ["open", "checked", "value"]) if (fresh && name in old) fresh[name] = old[name];
    if (fresh?.matches("[data-copy]")) fresh.textContent = old.textContent;
  }
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

// A part that is redrawn between the press and the release of a click would swallow it.
let pressed = null;
addEventListener("pointerdown", () => {
  pressed = new Promise((resolve) => {
    for (const name of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(name, resolve, { once: true });
    setTimeout(resolve, 3000);
  }).then(() => new Promise((resolve) => setTimeout(resolve)));
});
export const released = () => pressed;
