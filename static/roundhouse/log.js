// A round's log: it follows the newest line, searches on the hub, and fetches earlier lines when asked.
import { read } from "./socket.js";

const MOST_LINES = 5000;
const clock = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });

export class Log {
  search = "";
  earlierCursor = "";
  loads = 0;
  held = null; // lines that came while a page was being fetched

  constructor(card) {
    this.url = card.dataset.url;
    for (const id of ["log", "lines", "follow", "earlier", "no-match"]) this[id] = document.getElementById(id);
    const { log, follow } = this;
    follow.onchange = () => this.keepUp();
    log.onscroll = () => (follow.checked = log.scrollHeight - log.scrollTop - log.clientHeight < 30);
    this.earlier.onclick = () => this.showEarlier();
    let typing;
    document.getElementById("search").oninput = (event) => {
      clearTimeout(typing);
      typing = setTimeout(() => this.load(event.target.value), 200);
    };
  }

  fetch(before) {
    return read(`${this.url}?${new URLSearchParams({ before, search: this.search })}`, "json");
  }

  async load(search) {
    const load = ++this.loads;
    this.search = search;
    this.held ??= [];
    const page = await this.fetch("");
    if (load !== this.loads) return;
    const { held } = this;
    this.held = null;
    if (page) this.reset(page);
    this.append(held);
  }

  reset(page) {
    this.lines.replaceChildren();
    this.seen = new Set();
    this.noteEarlier(page);
    this.follow.checked = true;
    this.append(page.lines);
  }

  append(lines) {
    if (this.held) return this.held.push(...lines);
    const wanted = lines.filter((line) => line.text.toLowerCase().includes(this.search.toLowerCase()));
    this.lines.append(...this.rows(wanted));
    this["no-match"].hidden = !this.search || this.lines.hasChildNodes();
    this.keepUp();
    if (wanted.length && this.follow.checked && this.seen.size > MOST_LINES) this.load(this.search);
  }

  async showEarlier() {
    const page = await this.fetch(this.earlierCursor);
    if (!page) return;
    const fromEnd = this.log.scrollHeight - this.log.scrollTop;
    this.lines.prepend(...this.rows(page.lines));
    this.noteEarlier(page);
    this.log.scrollTop = this.log.scrollHeight - fromEnd;
  }

  noteEarlier(page) {
    this.earlierCursor = page.cursor;
    this.earlier.hidden = !page.more;
  }

  keepUp() {
    if (this.follow.checked) this.log.scrollTop = this.log.scrollHeight;
  }

  rows(lines) {
    return lines.filter((line) => !this.seen.has(line.id)).map((line) => {
      this.seen.add(line.id);
      const [row, time, text] = ["div", "time", "span"].map((tag) => document.createElement(tag));
      row.dataset.kind = line.kind;
      time.textContent = clock.format(line.at * 1000);
      text.textContent = line.text;
      row.append(time, text);
      return row;
    });
  }
}
