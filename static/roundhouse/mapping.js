// Shows the first rows as they would be with the form's choices, and offers the columns that those give.
import { read } from "./socket.js";

let newest = 0;

async function preview(form) {
  const asked = ++newest;
  const choices = new URLSearchParams(new FormData(form));
  choices.delete("csrfmiddlewaretoken");
  const html = await read(`${form.dataset.preview}?${choices}`, "text");
  if (asked !== newest || html === null) return;
  form.querySelector("[data-preview-rows]").innerHTML = html;
  const columns = form.querySelector("[data-columns]");
  if (!columns) return;
  const kept = [...form.querySelectorAll("select")].map((select) => offer(select, columns.options));
  if (kept.includes(false)) await preview(form);
}

// Returns whether the column that was chosen is among the new ones.
function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(select.options[0], ...[...options].map((option) => option.cloneNode(true)));
  select.value = chosen;
  if (select.selectedIndex < 0) select.value = "";
  return select.value === chosen;
}

addEventListener("change", ({ target: { form } }) => form?.dataset.preview && preview(form));
