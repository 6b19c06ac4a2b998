// The top of the page: the sentence, what needs attention, and the run's main figures.

const STATE_TONES = { running: "good", starting: "blue", paused: "warn", idle: "grey" };
const PACE_STEPS = 20; // As in the coordinator's sentence.
const LOSS_IS_NEWS_SECONDS = 300;
const STRAGGLERS_NAMED = 3;

const justLost = (peer, now) => peer.state === "lost" && now - peer.heard_at < LOSS_IS_NEWS_SECONDS;
const stepSeconds = (point) =>
  sum([point.compute_seconds, point.waiting_seconds, point.network_seconds]);

/** The peers for which the open step has waited much longer than a step takes. */
function holdingUp({ stats, recent }) {
  const usual = median(recent.slice(-PACE_STEPS).map(stepSeconds)) ?? 0;
  const { seconds, peers } = stats.waiting ?? { seconds: 0, peers: [] };
  const everyone = peers.length >= stats.members;
  return seconds >= Math.max(2, 1.5 * usual) && !everyone ? peers : [];
}

function whySlow(peer, peers) {
  if (peer.straggling === "network") return "is slow to move its bytes.";
  const usual = median(
    peers.filter((p) => isMember(p) && !p.straggling).map((p) => p.compute_seconds),
  );
  if (!(peer.compute_seconds > usual)) return "hands in late.";
  return `computes for ${duration(peer.compute_seconds)} a step, the others for ${duration(usual)}.`;
}

/** What needs attention, worst first, as [tone, subject, text]. */
function* notes(view) {
  const { stats, peers, recent, now } = view;
  const names = (some) => listed(some.map((peer) => peer.name));
  const held = holdingUp(view);
  if (held.length) {
    const verb = held.length > 1 ? "have" : "has";
    yield [
      "warn",
      listed(held),
      `${verb} held up step ${stats.waiting.step} for ${age(stats.waiting.seconds)}.`,
    ];
  }
  const slow = peers.filter((peer) => peer.straggling && !held.includes(peer.name));
  slow.sort((a, b) => b.waited_for - a.waited_for);
  for (const peer of slow.slice(0, STRAGGLERS_NAMED))
    yield ["warn", peer.name, whySlow(peer, peers)];
  const rest = slow.slice(STRAGGLERS_NAMED);
  if (rest.length)
    yield ["warn", names(rest), `also ${rest.length > 1 ? "slow" : "slows"} the run.`];

  const reducers = stats.stragglers.filter((name) => stats.reducers.includes(name));
  for (const name of reducers.slice(0, STRAGGLERS_NAMED))
    yield ["warn", name, "is a reducer, and slow to move its bytes."];
  const joiner = stats.joiners[0];
  if (joiner?.seconds >= 2)
    yield ["warn", joiner.name, `has waited ${age(joiner.seconds)} to take part: ${joiner.reason}.`];

  const lost = peers.filter((peer) => justLost(peer, now));
  if (lost.length > 1)
    yield ["bad", names(lost), `were lost in the last ${age(LOSS_IS_NEWS_SECONDS)}.`];
  else if (lost.length) {
    const { name, times_lost: times, heard_at: when, reason } = lost[0];
    const often = times > 1 ? `${times} times, last ` : "";
    yield ["bad", name, `was lost ${often}${age(now - when)} ago: ${reason}.`];
  }
  const odd = peers.filter((peer) => isMember(peer) && peer.outlier);
  if (odd.length)
    yield ["bad", names(odd), `${odd.length > 1 ? "send" : "sends"} gradients unlike the group's.`];

  const skipped = recent.length - 1 - recent.findLastIndex((point) => point.contributors > 0);
  if (skipped > 1)
    yield ["bad", "Steps are skipped:", `the last ${skipped} had no usable gradient.`];

  if (!stats.members) return;
  if (stats.plan?.bottleneck) yield ["warn", "Bottleneck:", stats.plan.bottleneck];
  if (stats.tuning) {
    const subject = `Peers compute ${percent(stats.compute_share)} of the time.`;
    yield ["grey", subject, `For over 90%: ${stats.tuning.text}`];
  }
  const apart = stats.plan?.unreachable ?? [];
  if (apart.length)
    yield ["grey", names(apart), `can't be reached to reduce a share: ${apart[0].reason}`];
  for (const [way, how] of [
    ["reversed", "dialled in reverse"],
    ["relayed", "relayed by the coordinator"],
  ]) {
    const found = (stats.plan?.detours ?? []).filter((detour) => detour.way === way);
    const pairs = found.map(({ peer, reducer }) => ({ name: `${peer} → ${reducer}` }));
    if (found.length) yield ["grey", names(pairs), `${how}: ${found[0].reason}`];
  }
}

/** As [label, value, detail]. */
function tiles({ stats, peers, recent, now }) {
  const last = recent.slice(-PACE_STEPS);
  const timed = last.filter((point) => known(point.compute_seconds));
  const seconds = sum(timed.map(stepSeconds));
  const overdue = Math.max(0, now - last.at(-1)?.time - seconds / timed.length); // So a stall shows.
  const rate = (read) => (stats.members ? sum(timed.map(read)) / (seconds + overdue) : null);
  const perSecond = (text) => (text === NONE ? text : `${text}/s`);
  const waiting = sum(timed.map((point) => point.waiting_seconds)) / seconds;
  const others = ["behind", "away", "lost", "left"]
    .map((state) => [peers.filter((peer) => peer.state === state).length, state])
    .filter(([count]) => count)
    .map((words) => words.join(" "));
  if (stats.reducers.length) others.push(counted(stats.reducers.length, "reducer"));
  const target = stats.config.target_weight;
  const progress = [
    known(stats.epoch) && `${counted(stats.epoch, "epoch")} done`,
    target && `${amount(stats.accumulated_weight)} of ${amount(target)} gathered`,
  ];
  return [
    ["Steps", whole(stats.step), progress.filter(Boolean).join(", ") || "committed"],
    ["Members", whole(stats.members), others.join(", ") || (stats.members ? "all active" : "")],
    [
      "Step time",
      duration(median(timed.map(stepSeconds))),
      known(waiting) ? `${percent(waiting)} of it waiting` : "",
    ],
    ["Computing", percent(stats.compute_share), "of the peers' time"],
    [
      "Samples",
      perSecond(amount(rate((point) => point.weight))),
      `${amount(stats.total_weight)} in all`,
    ],
    [
      "Uploads",
      perSecond(bytes(rate((point) => point.wire_bytes * point.contributors))),
      `${bytes(stats.bytes_received)} in all`,
    ],
    [
      "Steps with a failure",
      whole(stats.failed_steps),
      `${whole(stats.skipped_steps)} skipped, ${whole(stats.retries)} retried`,
    ],
  ];
}

function showState(text, tone) {
  Object.assign(find("#state"), { hidden: false, className: `badge ${tone}` });
  show(find("#state"), text);
}

function drawOverview(view) {
  const { stats } = view;
  const note = ([tone, subject, text]) =>
    element("li", { class: tone }, element("b", {}, subject), ` ${text}`);
  const tile = ([label, ...values]) =>
    element(
      "div",
      {},
      element("dt", {}, label),
      ...values.map((value) => element("dd", {}, value)),
    );
  showState(stats.state, STATE_TONES[stats.state]);
  show(
    find("#run"),
    `run ${stats.run_id} · ${stats.config.aggregation} · `,
    age(stats.run_seconds),
  );
  show(find("#summary"), stats.summary);
  show(find("#advice"), ...(stats.advice ? [stats.advice] : []));
  show(find("#notes"), ...[...notes(view)].map(note));
  show(find("#tiles"), ...tiles(view).map(tile));
}
