// Users' and models' texts only ever become text nodes. A view's HTML is escaped by the server.

const RIVALS = 5;
const USUAL_TOKENS = 64;
const byId = (id) => document.getElementById(id);

let messages = [];
// The ids of the latest answer, which the views are made from.
let latest = null;
let running = null;
let viewing = Promise.resolve();

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error || error.name === "AbortError";
}

async function ask(path, body, signal) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.status === 401) byId("key-row").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unread + read.value).split("\n\n");
    unread = lines.pop();
    for (const line of lines.filter((x) => x !== "data: [DONE]")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// A token with its spaces and control characters made visible.
function visible(token) {
  return token.replace(/[\x00-\x1f]/g, (x) => JSON.stringify(x).slice(1, -1)).replaceAll(" ", "·");
}

function percent(logProb) {
  return `${(100 * Math.exp(logProb)).toPrecision(3)}%`;
}

// A chunk's tokens, from the form of either endpoint, each with [token, log-probability] pairs.
function scoredTokens({ content, tokens, token_logprobs, top_logprobs }) {
  if (content) {
    return content.map((x) => ({ ...x, rivals: x.top_logprobs.map((y) => [y.token, y.logprob]) }));
  }
  return tokens.map((token, n) => (
    { token, logprob: token_logprobs[n], rivals: Object.entries(top_logprobs[n]) }
  ));
}

function press(button, group) {
  for (const other of group) other.setAttribute("aria-pressed", other === button);
}

function showRivals(button, { token, logprob, rivals }) {
  press(button, byId("tokens").children);
  const others = rivals.filter(([rival]) => rival !== token);
  const rows = [[token, logprob], ...others].sort((a, b) => b[1] - a[1]).map(([rival, logProb]) => {
    const bar = Object.assign(element("meter"), { value: Math.exp(logProb) });
    const row = element("tr", "", rival === token ? "chosen" : "");
    row.insertCell().append(element("span", visible(rival), "piece"));
    row.insertCell().append(percent(logProb));
    row.insertCell().append(bar);
    return row;
  });
  byId("rivals").replaceChildren(...rows);
}

function addToken(scored) {
  const button = element("button", visible(scored.token), "piece");
  button.title = percent(scored.logprob);
  button.style.background = `hsl(${130 * Math.exp(scored.logprob)} 70% 84%)`;
  button.onclick = () => showRivals(button, scored);
  byId("tokens").append(button);
  if (byId("tokens").children.length === 1) button.click();
}

function requestBody(isChat, prompt) {
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  const common = {
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    seed: number("seed"),
    stream: true,
    stream_options: { include_usage: true },
    return_token_ids: true,
  };
  if (!isChat) return { ...common, prompt, logprobs: RIVALS };
  const conversation = [...messages, { role: "user", content: prompt }];
  return { ...common, messages: conversation, logprobs: true, top_logprobs: RIVALS };
}

function showHistory(shown) {
  byId("history").replaceChildren(...shown.map((x) => element("li", x.content, x.role)));
}

function startAnswer(body) {
  latest = { is_chat: "messages" in body, prompt_token_ids: [], token_ids: [] };
  showHistory(messages);
  byId("echo").textContent = latest.is_chat ? `${body.messages.at(-1).content}\n\n` : body.prompt;
  for (const id of ["output", "usage", "tokens", "rivals"]) byId(id).replaceChildren();
  byId("result").hidden = false;
  showView(document.querySelector("[data-view=tokens]"));
}

function addChunk({ choices: [choice], usage }) {
  if (usage) {
    byId("usage").textContent = `${usage.prompt_tokens} tokens read, ${usage.completion_tokens} written.`;
    return;
  }
  byId("output").append(choice.text ?? choice.delta.content ?? "");
  latest.prompt_token_ids = choice.prompt_token_ids ?? latest.prompt_token_ids;
  latest.token_ids.push(...(choice.token_ids ?? []));
  if (choice.logprobs) scoredTokens(choice.logprobs).forEach(addToken);
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  for (const button of document.querySelectorAll("#send, #clear, nav button")) button.disabled = !!running;
}

async function send() {
  const isChat = byId("mode").value === "chat";
  const body = requestBody(isChat, byId("prompt").value);
  setRunning(new AbortController());
  showError(null);
  let response = null;
  try {
    response = await ask(isChat ? "v1/chat/completions" : "v1/completions", body, running.signal);
    startAnswer(body);
    for await (const chunk of events(response)) addChunk(chunk);
  } catch (error) {
    showError(error);
  }
  if (isChat && response) {
    messages = [...body.messages, { role: "assistant", content: byId("output").textContent }];
    byId("prompt").value = "";
  }
  setRunning(null);
}

function showView(button) {
  const { view } = button.dataset;
  const answer = latest;
  press(button, document.querySelectorAll("nav button"));
  byId("tokens-view").hidden = view !== "tokens";
  byId("view").hidden = view === "tokens";
  if (view === "tokens") return;
  byId("view").replaceChildren(element("p", "Working. A view is compiled when it is first opened.", "note"));
  const isWanted = () => answer === latest && button.getAttribute("aria-pressed") === "true";
  // The server makes one view at a time.
  viewing = viewing.then(async () => {
    try {
      const html = isWanted() && (await (await ask("inside", { view, ...answer })).text());
      if (isWanted()) byId("view").innerHTML = html;
    } catch (error) {
      if (isWanted()) byId("view").replaceChildren(element("p", error.message));
    }
  });
}

function clear() {
  messages = [];
  latest = null;
  showHistory(messages);
  showError(null);
  byId("result").hidden = true;
}

async function describeModel() {
  try {
    const [model] = (await (await ask("v1/models")).json()).data;
    document.title = byId("name").textContent = model.id;
    byId("mode").value = model.chats ? "chat" : "complete";
    byId("mode").disabled = !model.chats;
    byId("max-tokens").value = Math.min(USUAL_TOKENS, model.max_new_tokens, Math.ceil(model.max_model_len / 2));
    showError(null);
  } catch (error) {
    showError(error);
  }
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  if (!running) send();
};
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("form").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = clear;
byId("mode").onchange = clear;
byId("key").onchange = describeModel;
for (const button of document.querySelectorAll("nav button")) button.onclick = () => showView(button);
describeModel();
