const PAGE_ROWS = 100, INITIALLY_OPEN_ROWS = 3;
const list = document.getElementById("recordings"), filter = document.getElementById("filter");
const recordings = [...list.children];
let page = 0;

function showPage(pageIndex) {
  const words = filter.words.value.toLowerCase().split(/\s+/);
  const matching = recordings.filter(recording => {
    const text = recording.firstElementChild.textContent.toLowerCase();
    return filter[recording.className].checked && words.every(word => text.includes(word));
  });
  page = pageIndex;
  const first = page * PAGE_ROWS, shown = matching.slice(first, first + PAGE_ROWS);
  list.replaceChildren(...shown);
  document.getElementById("shown").textContent =
    shown.length ? `${first + 1} to ${first + shown.length} of ${matching.length.toLocaleString("en")}` : "None match";
  filter.previous.disabled = page === 0;
  filter.next.disabled = first + PAGE_ROWS >= matching.length;
  filter.previous.hidden = filter.next.hidden = recordings.length <= PAGE_ROWS;
}

list.addEventListener("toggle", event => draw(event.target), true);
filter.addEventListener("input", () => showPage(0));
filter.addEventListener("submit", event => event.preventDefault());
filter.previous.addEventListener("click", () => showPage(page - 1));
filter.next.addEventListener("click", () => showPage(page + 1));
showPage(0);
list.className = "paged";
for (const recording of recordings.slice(0, INITIALLY_OPEN_ROWS)) {
  recording.open = true;
  draw(recording);
}
