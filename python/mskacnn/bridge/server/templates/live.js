const POLL_PERIOD_MS = 300, TIMEOUT_MS = 2500;
const main = document.querySelector("main"), stale = document.getElementById("stale");
const filters = document.getElementById("filters");
const htmlById = new Map([...main.querySelectorAll("[data-live]")].map(region => [region.id, region.innerHTML]));
let lastResponseMs = Date.now(), latestText = "";

function updateStaleOverlay() {
  const isStale = Math.abs(Date.now() - lastResponseMs) > TIMEOUT_MS;
  if (isStale) document.getElementById("last-response").textContent = `Last heard at ${new Date(lastResponseMs).toLocaleTimeString()}.`;
  stale.hidden = !isStale;
  main.hidden = isStale;
}

async function addPlots(attempt) {
  const {points, why_not: errorMessage} = await (await fetch(attempt.dataset.plots)).json();
  for (const point of attempt.querySelectorAll(".point")) {
    point.dataset.evidence = JSON.stringify(points[JSON.parse(point.dataset.name)] ?? {});
    draw(point);
  }
  if (errorMessage) add(attempt, "p", {class: "note"}, errorMessage);
}

function initializeRegion(region) {
  for (const time of region.querySelectorAll("time")) {
    const date = new Date(time.dateTime), isToday = date.toDateString() === new Date().toDateString();
    time.textContent = isToday ? date.toLocaleTimeString() : date.toLocaleString();
  }
  region.querySelectorAll("[data-plots]").forEach(addPlots);
}

async function refreshPage() {
  const requestMs = Date.now(), url = location.href;
  const response = await fetch(url, {signal: AbortSignal.timeout(TIMEOUT_MS)});
  const text = await response.text();
  if (text !== latestText && url === location.href) updatePage(text);
  lastResponseMs = requestMs;
  updateStaleOverlay();
  for (const expiry of main.getAnimations()) expiry.currentTime = 0;
}

// Replace only the regions that changed, to preserve plots, the text selection and the search box.
function updatePage(text) {
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!page.querySelector("main")) throw new Error("The response has no <main> element.");
  for (const newRegion of page.querySelectorAll("[data-live]")) {
    if (htmlById.get(newRegion.id) === newRegion.innerHTML) continue;
    htmlById.set(newRegion.id, newRegion.innerHTML);
    const region = document.getElementById(newRegion.id);
    region.innerHTML = newRegion.innerHTML;
    initializeRegion(region);
  }
  document.title = document.querySelector("h1").textContent = page.title;
  latestText = text;
}

async function pollServer() {
  await refreshPage().catch(updateStaleOverlay);
  setTimeout(pollServer, POLL_PERIOD_MS);
}

document.addEventListener("input", event => {
  if (event.target.form === filters) history.replaceState(null, "", `?${new URLSearchParams(new FormData(filters))}`);
});
filters?.addEventListener("submit", event => event.preventDefault());
document.getElementById("confirm")?.addEventListener("submit", async event => {
  event.preventDefault();
  const {token, ...confirmation} = Object.fromEntries(new FormData(event.target)), outcome = event.target.querySelector("output");
  outcome.value = "Not recorded yet.";
  const headers = token ? {Authorization: `Bearer ${encodeURI(token.trim())}`} : {};
  const response = await fetch("/confirmations", {method: "POST", headers, body: JSON.stringify(confirmation)});
  outcome.value = response.ok ? "Recorded." : (await response.json()).reason;
});
document.addEventListener("visibilitychange", updateStaleOverlay);
setInterval(updateStaleOverlay, POLL_PERIOD_MS);
initializeRegion(main);
setTimeout(pollServer, POLL_PERIOD_MS);
