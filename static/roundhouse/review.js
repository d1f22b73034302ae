// The keys of a request's correction. Those of its buttons are every page's.
const field = document.getElementById("correction");

addEventListener("keydown", (event) => {
  const held = event.ctrlKey || event.metaKey;
  if (event.target !== field) {
    if (event.key.toLowerCase() !== "c" || held) return;
    event.preventDefault();
    field.focus();
    field.select();
  } else if (event.key === "Escape") field.blur();
  else if (event.key === "Enter" && held) document.getElementById("correct").click();
});
