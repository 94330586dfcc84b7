// The pages work without this. It keeps them up to date, and only ever adds what a job wrote as text.
const main = () => document.querySelector("main");

function followJob(url) {
  const source = new EventSource(url);
  const log = document.getElementById("live");
  const append = (node) => {
    if (!log) return;
    const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    log.append(node);
    if (atEnd) log.scrollTop = log.scrollHeight;
  };
  source.addEventListener("log", (event) => append(JSON.parse(event.data)));
  source.addEventListener("mark", (event) =>
    append(Object.assign(document.createElement("b"), { textContent: JSON.parse(event.data) })));
  source.addEventListener("status", (event) => {
    if (JSON.parse(event.data) === main().dataset.status) return;
    source.close();
    location.reload();
  });
  return source;
}

async function refreshWaiting(notice) {
  try {
    const response = !document.hidden && (await fetch(`${location.pathname}/waiting`));
    if (response.ok) notice.textContent = await response.text();
  } catch {
    // The server is away; the next turn tries again.
  } finally {
    setTimeout(refreshWaiting, 3000, notice);
  }
}

const isInUse = () => main().contains(document.activeElement) || !getSelection().isCollapsed;

async function refreshQueue() {
  try {
    if (document.hidden || isInUse()) return;
    const response = await fetch(location.href);
    if (response.status === 401) location.reload();
    if (response.ok) {
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      if (isInUse()) return;
      fresh.querySelector(".filters").replaceWith(document.querySelector(".filters")); // with what was typed
      main().replaceWith(fresh.querySelector("main"));
    }
  } catch {
    // The server is away; the next turn tries again.
  } finally {
    setTimeout(refreshQueue, 3000);
  }
}

// A browser opens only six connections to a server, so a tab that is out of sight gives its own up.
if (main().dataset.live) {
  let source;
  const look = () => {
    source?.close();
    if (document.hidden) return;
    document.getElementById("live")?.replaceChildren();
    source = followJob(main().dataset.live);
  };
  document.addEventListener("visibilitychange", look);
  look();
}
if (document.getElementById("waiting")) setTimeout(refreshWaiting, 3000, document.getElementById("waiting"));
if ("refresh" in main().dataset) setTimeout(refreshQueue, 3000);
