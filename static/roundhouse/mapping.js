// Shows the first rows as they would be with the chosen columns.

let newest = 0;

addEventListener("change", async ({ target: { form } }) => {
  if (!form?.dataset.preview) return;
  const asked = ++newest;
  const choices = new URLSearchParams(new FormData(form));
  choices.delete("csrfmiddlewaretoken");
  const html = await (await fetch(`${form.dataset.preview}?${choices}`)).text();
  if (asked === newest) form.querySelector("[data-preview-rows]").innerHTML = html;
});
