// Uploads a dataset in pieces, and goes on after a cut.

const PIECE_BYTES = 4 * 2 ** 20;
const TRIES = 30;
const [drop, input, uploading, problem, remote] = ["drop", "file", "uploading", "problem", "remote"].map((id) =>
  document.getElementById(id),
);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function call(method, path, body) {
  const headers = { "X-CSRFToken": document.forms.act.csrfmiddlewaretoken.value };
  if (body && !(body instanceof ArrayBuffer)) body = JSON.stringify(body);
  for (let tries = 1; ; tries++) {
    const response = await fetch(`/api/v1/${path}`, { method, headers, body }).catch(() => null);
    const answer = await response?.json().catch(() => null);
    if (response?.ok) return answer;
    if (answer?.detail) throw new Error(answer.detail);
    if (tries === TRIES) throw new Error("The hub is not answering. Try again when it is back.");
    await sleep(2000);
  }
}

async function sha256(bytes) {
  if (!crypto.subtle) return ""; // a plain http address in a local network
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function send(file) {
  const [label, bar] = uploading.children;
  label.textContent = `Uploading ${file.name}`;
  uploading.hidden = false;
  let upload = await call("POST", "uploads", { name: file.name, size: file.size });
  while (upload.state !== "stored") {
    bar.value = upload.received / (file.size || 1);
    if (upload.state === "damaged") throw new Error("The file was damaged on its way. Try again.");
    if (upload.state === "receiving") {
      const piece = await file.slice(upload.received, upload.received + PIECE_BYTES).arrayBuffer();
      upload = await call("PUT", `uploads/${upload.id}?offset=${upload.received}&sha256=${await sha256(piece)}`, piece);
    } else {
      await sleep(150);
      upload = await call("GET", `uploads/${upload.id}`);
    }
  }
  return { upload: upload.id };
}

async function bring(source) {
  problem.hidden = true;
  const project = new URLSearchParams(location.search).get("project") ?? "";
  try {
    const dataset = await call("POST", "datasets", { ...(await source()), project });
    location.href = dataset.url + (project && `?${new URLSearchParams({ project })}`);
  } catch (error) {
    Object.assign(problem, { textContent: error.message, hidden: false });
    uploading.hidden = true;
    input.value = "";
  }
}

input.onchange = () => input.files.length && bring(() => send(input.files[0]));
drop.ondragover = (event) => {
  event.preventDefault();
  drop.classList.add("over");
};
drop.ondragleave = () => drop.classList.remove("over");
drop.ondrop = (event) => {
  event.preventDefault();
  drop.classList.remove("over");
  const files = [...event.dataTransfer.files];
  bring(() => {
    if (files.length !== 1) throw new Error("Drop one file at a time. A round can train on several datasets.");
    return send(files[0]);
  });
};
remote.onsubmit = (event) => {
  event.preventDefault();
  const { dataset, split } = Object.fromEntries(new FormData(remote));
  bring(() => ({ remote: `hf:${dataset.trim().replace(/^(hf:|https:.*?\/datasets\/)/, "")}:${split.trim()}` }));
};
