// What every page does: Copy buttons, confirmations, and keeping the parts marked `data-live` up to date.

import "./forms.js";
import { listen, read, redraw, released } from "./socket.js";

addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.confirm && !confirm(button.dataset.confirm)) event.preventDefault();
  if (button?.matches("[data-copy]")) {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    // The clipboard's API is missing on a plain http address in a local network.
    await (navigator.clipboard?.writeText(code.textContent) ?? document.execCommand("copy"));
    const say = (word) => ((document.getElementById(button.id) ?? button).textContent = word); // it may be redrawn
    say("Copied");
    setTimeout(say, 2000, "Copy");
  }
});

// Enter in a field of the shared form would press the page's first button, whichever that is.
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("input[form=act]")) return;
  event.preventDefault();
  event.target.closest(".row").querySelector("button").click();
});

// A button that names its keys is pressed by them.
addEventListener("keydown", (event) => {
  if (event.repeat || event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select")) return;
  document.querySelector(`[aria-keyshortcuts~="${CSS.escape(event.key)}" i]`)?.click();
});

async function refresh() {
  if (!document.querySelector("[data-live]")) return;
  const html = await read(location.href, "text");
  if (!html) return;
  const page = new DOMParser().parseFromString(html, "text/html");
  await released();
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    const settled = !fresh?.hasAttribute("data-live");
    if (settled && part.dataset.live === "reload") return location.reload();
    if (fresh) redraw(part, fresh.innerHTML);
    if (settled) part.removeAttribute("data-live");
  }
  dispatchEvent(new Event("redrawn"));
}

if (document.querySelector("[data-live]")) listen(`/ws/page/${document.querySelector("#fleet") ? "?shared" : ""}`, { pause: 700, receive: refresh });
