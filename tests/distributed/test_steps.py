"""Every kind of step gives the one-process value on real ranks, in a plain loop and under a Trainer."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import oracle
from ranks import error_of, on_ranks
from samples import A, close, make
from steps import CLASSES, STEPS, as_one_graph, sentences
from torch_pccc import without_padding
from torch_pccc.callbacks import DropPadding
from trainers import Trainable, loader, trainer


def new_metric(**options):
    return make("multiclass", CLASSES, ignore_index=-100, class_dim=-1, **options)


def outcome(metric):
    """Return the value and the count, or the refusal."""
    found = []
    return error_of(lambda: found.append(metric.summary())) or (found[0].pccc, found[0].count)


def expected(step, samples):
    preds, labels = step.rows(samples)
    return oracle.agreement(preds, labels, "multiclass")[0], len(labels)


def loader_of(samples, step, size, shuffle=False, **options):
    sampler = DistributedSampler(samples, shuffle=shuffle)
    return DataLoader(samples, size, sampler=sampler, collate_fn=step.collate, **options)


def in_a_plain_loop(step, batches, **options):
    metric, sizes = new_metric(), []
    for batch in without_padding(batches, **options):
        step.feed(metric, *batch)
        sizes.append(len(batch[1]))
        dist.barrier()  # any collective of a step needs equally many steps
    return outcome(metric), sizes


class Stepping(Trainable):
    def __init__(self, step):
        super().__init__(metric=new_metric())
        self.step, self.sizes, self.outcome = step, [], None

    def validation_step(self, batch):
        self.step.feed(self.metric, *batch)
        self.sizes.append(len(batch[1]))
        self.log("size", float(len(batch[1])), sync_dist=True, on_step=True, on_epoch=False, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch):
        self.step.feed(self.metric, *batch)
        self.sizes.append(len(batch[1]))
        return 0

    def on_validation_epoch_start(self):
        self.sizes = []

    def on_validation_epoch_end(self):
        self.outcome = outcome(self.metric)

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def under_a_trainer(step, batches, stage="validate", **options):
    module, runner = Stepping(step), trainer(**options)
    if stage == "fit":
        runner.fit(module, loader(*A), batches)
    else:
        getattr(runner, stage)(module, batches, **{} if stage == "predict" else {"verbose": False})
    return module.outcome, module.sizes


def every_step(rank, way):
    run = in_a_plain_loop if way == "loop" else lambda *args: under_a_trainer(*args, stage=way)
    return [run(step, loader_of(sentences(23), step, 4)) for step in STEPS.values()]


@pytest.mark.parametrize(
    ("way", "world"), [("loop", 2), ("loop", 3), ("fit", 3), ("validate", 2), ("test", 3), ("predict", 2)]
)
def test_every_step_is_exact_and_a_plain_one_keeps_its_batches(way, world):
    for outcomes in on_ranks(world, every_step, way):
        for (name, step), (found, sizes) in zip(STEPS.items(), outcomes, strict=True):
            assert not isinstance(found, str), name
            close(found, expected(step, sentences(23)))
            assert not step.keeps_its_batches or sizes == [4] * (24 // world // 4), name


def drawn_cases(seed, world):
    rng = random.Random(seed)
    for index in range(42):
        options = {"shuffle": rng.random() < 0.5, "num_workers": int(rng.random() < 0.15)}
        options["persistent_workers"] = bool(options["num_workers"]) and rng.random() < 0.5
        # Forking is Linux's usual way. These ranks would otherwise start a new interpreter for each worker.
        options["multiprocessing_context"] = "fork" if options["num_workers"] else None
        name, way = list(STEPS)[index % len(STEPS)], rng.choice(["loop", "loop", "validate", "fit"])
        yield name, way, rng.randint(world, 45), rng.choice([1, 2, 3, 4, 7]), options


def drawn(rank, seed):
    outcomes = []
    for index, (name, way, number, size, options) in enumerate(drawn_cases(seed, dist.get_world_size())):
        step = STEPS[name]
        batches = loader_of(sentences(number, index), step, size, **options)
        outcomes.append((in_a_plain_loop(step, batches) if way == "loop" else under_a_trainer(step, batches, way))[0])
    return outcomes


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    ("world", "seed"), [(2, 0), *(pytest.param(*case, marks=pytest.mark.heavy) for case in [(2, 1), (3, 0), (4, 0)])]
)
def test_any_size_batch_shuffle_workers_collate_and_step(world, seed):
    first, *others = on_ranks(world, drawn, seed + 10 * world)
    assert all(repr(other) == repr(first) for other in others)
    for index, (case, found) in enumerate(zip(drawn_cases(seed + 10 * world, world), first, strict=True)):
        name, _, number, size, _ = case
        if isinstance(found, str):  # with a single batch, there was none to learn from
            assert "shorten=True" in found
            assert -(-number // world) <= size, case
            assert not STEPS[name].keeps_its_batches, case
        else:
            close(found, expected(STEPS[name], sentences(number, index)))


def one_batch(rank):
    step = STEPS["filtered"]
    batches = loader_of(sentences(7), step, 8)
    refused = [in_a_plain_loop(step, batches)[0], under_a_trainer(step, batches)[0]]
    forced = [
        in_a_plain_loop(step, batches, shorten=True)[0],
        under_a_trainer(step, batches, callbacks=[DropPadding(shorten=True)])[0],
        under_a_trainer(step, without_padding(batches, shorten=True))[0],
    ]
    return refused, forced


def test_with_one_batch_the_refusal_names_the_switch_that_helps():
    for refused, forced in on_ranks(2, one_batch):
        assert all("shorten=True" in message for message in refused)
        close(forced, [expected(STEPS["filtered"], sentences(7))] * 3)


def late_updates(rank, number):
    samples, step, outcomes = sentences(number), STEPS["graph"], []
    batches = loader_of(samples, step, 4)

    metric, previous = new_metric(), None
    for batch in without_padding(batches):  # a prefetch of one batch
        if previous is not None:
            metric.update(*previous)
        previous = batch
    metric.update(*previous)
    outcomes.append(outcome(metric))

    metric, other = new_metric(), new_metric()
    other.update(*as_one_graph(samples))
    collected = list(without_padding(batches))
    other.compute()  # which must not make the loop forget what it owes the first
    metric.update(*as_one_graph(collected))
    return [*outcomes, outcome(metric)]


def test_a_prefetch_and_one_update_after_the_loop():
    for outcomes in on_ranks(2, late_updates, 23):
        close(outcomes, [expected(STEPS["graph"], sentences(23))] * 2)


def test_after_a_last_batch_that_is_the_repeat_alone_only_the_prefetch_can_be_followed():
    for prefetched, collected in on_ranks(2, late_updates, 17):
        close(prefetched, expected(STEPS["graph"], sentences(17)))
        assert "could not be located" in collected


class Collecting(Stepping):
    def validation_step(self, batch):
        self.sizes.append(tuple(tensor[batch[1] >= 0] for tensor in batch))

    def on_validation_epoch_end(self):
        self.metric.update(*as_one_graph(self.sizes))
        super().on_validation_epoch_end()


def collected_under_a_trainer(rank):
    batches, fitted, validated = loader_of(sentences(23), STEPS["plain"], 4), Collecting(None), Collecting(None)
    trainer().fit(fitted, loader(*A), batches)
    trainer().validate(validated, batches, verbose=False)
    return fitted.outcome, validated.outcome


def test_one_update_at_the_epochs_end_is_exact_after_a_sanity_check_and_refused_without():
    for fitted, validated in on_ranks(2, collected_under_a_trainer):
        close(fitted, expected(STEPS["plain"], sentences(23)))
        assert "shorten=True" in validated


class Gathering(Stepping):
    def validation_step(self, batch):
        self.sizes.append(self.all_gather(batch[1][:, 0]).shape)
        if self.step is not None:
            self.step.feed(self.metric, *batch)

    def on_validation_epoch_end(self):
        self.outcome = self.step and outcome(self.metric)


def gathering(rank):
    outcomes = []
    for step in (STEPS["plain"], None, STEPS["filtered"]):
        module = Gathering(step)
        trainer().fit(
            module, loader(*A), loader_of(sentences(23), STEPS["collate sorts" if step is None else "plain"], 4)
        )
        assert module.sizes == [(2, 4)] * 3
        outcomes.append(module.outcome)
    return outcomes


def test_a_step_that_gathers_keeps_its_batches():
    for as_loaded, _, filtered in on_ranks(2, gathering):
        close(as_loaded, expected(STEPS["plain"], sentences(23)))
        assert "all_gather" in filtered


def under_fsdp2(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Linear(CLASSES, CLASSES, bias=False, dtype=torch.float64)
    torch.nn.init.eye_(model.weight)
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)), reshard_after_forward=True)
    outcomes = []
    for step in STEPS.values():
        metric = new_metric()
        with torch.no_grad():
            for preds, labels in without_padding(loader_of(sentences(23), step, 3)):
                step.feed(metric, model(preds), labels)
        outcomes.append(outcome(metric))
    return outcomes


def test_fsdp2_runs_with_every_step():
    for outcomes in on_ranks(3, under_fsdp2):
        close(outcomes, [expected(step, sentences(23)) for step in STEPS.values()])


def with_an_interval(rank, name):
    step, metric = STEPS[name], new_metric(confidence=0.95)
    for batch in without_padding(loader_of(sentences(23), step, 4)):
        step.feed(metric, *batch)
    return error_of(metric.compute) or metric.summary().pccc_se


@pytest.mark.parametrize("world", [1, 2])
def test_flattened_tokens_get_the_interval_of_their_sentences_and_filtered_ones_ask_for_clusters(world):
    preds, labels = STEPS["plain"].collate(sentences(23))
    by_sentence = oracle.jackknife_of_weights(preds.mT, labels, "multiclass", ignore_index=-100)[0]
    close(on_ranks(world, with_an_interval, "flattened"), [by_sentence] * world, 1e-8)
    for name in ("filtered", "each sentence", "two views"):
        assert all("`cluster=`" in message for message in on_ranks(world, with_an_interval, name))


def short_loop_cases(world):
    """Loaders of one or two small batches, whose labels say little about their order."""
    rng = random.Random(world)
    for seed in range(60):
        size = rng.choice([2, 3, 4])
        number = rng.choice([1, 2]) * size * world - rng.randint(1, world - 1)
        preds, grades = torch.rand(2, number, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        yield preds, (grades * rng.choice([1.2, 2, 4])).long(), size, rng.choice(["copies", "thresholds"])


def short_loops(rank, reorders):
    outcomes = []
    for preds, grades, size, labelling in short_loop_cases(dist.get_world_size()):
        grades = grades.clamp(max=1) if labelling == "copies" else grades
        rows, metric = list(zip(preds, grades, strict=True)), make("binary")
        for p, y in without_padding(DataLoader(rows, size, sampler=DistributedSampler(rows))):
            order = p.argsort() if reorders else slice(None)
            metric.update(p[order], (y.float() if labelling == "copies" else y > 0)[order])
        outcomes.append(error_of(metric.compute) or metric.summary().brier)
    return outcomes


@pytest.mark.parametrize("reorders", [False, True])
@pytest.mark.parametrize("world", [2, 3])
def test_a_reordering_that_the_labels_hide_is_never_silently_wrong(world, reorders):
    first, *others = on_ranks(world, short_loops, reorders)
    assert all(repr(other) == repr(first) for other in others)
    for (preds, grades, _, _), found in zip(short_loop_cases(world), first, strict=True):
        if isinstance(found, str):
            assert reorders
            assert "shorten=True" in found
        else:
            close(found, (preds - (grades > 0).double()).square().mean())


def with_dropout(rank):
    rows, metric = [(0.5, index % 100 == 7 or index % 100 == 50) for index in range(1001)], make("binary")
    for p, y in without_padding(DataLoader(rows, 32, sampler=DistributedSampler(rows))):
        metric.update(p * torch.rand(len(p)), y.float())
    return metric.summary().count


def test_predictions_may_be_random_where_a_few_events_show_the_order():
    assert on_ranks(2, with_dropout) == [1001, 1001]


def padded_with_weights(rank):
    def collate(samples):
        masks = [torch.ones_like(sample) for sample in samples]
        return pad_sequence(samples, True, 0.5), pad_sequence(masks, True).long() * 0, pad_sequence(masks, True)

    samples, metric = [torch.linspace(0.1, 0.4, 3 + index) for index in range(7)], make("binary")
    sampler = DistributedSampler(samples, shuffle=False)
    for p, y, w in without_padding(DataLoader(samples, 2, sampler=sampler, collate_fn=collate)):
        metric.update(p, y.float(), w)
    return metric.summary().count


def test_a_repeat_is_confirmed_whatever_length_it_was_padded_to():
    assert on_ranks(2, padded_with_weights) == [sum(range(3, 10))] * 2


def with_a_repeat_that_rounds_otherwise(rank):
    """The last batch has another shape, so a half-precision model may put its logits one step further."""
    counts, logits = [], torch.linspace(1, 2, 7).bfloat16()
    for cast in (torch.Tensor.bfloat16, torch.Tensor.float):
        metric, sampler = make("binary", from_logits=True), DistributedSampler(logits, shuffle=False)
        for index, x in enumerate(without_padding(DataLoader(logits, 2, sampler=sampler))):
            metric.update(cast(x + index * 2**-7), torch.zeros(len(x)))
        counts.append(metric.summary().count)
    return counts


def test_a_repeat_is_confirmed_if_half_precision_predictions_come_as_float32():
    assert on_ranks(2, with_a_repeat_that_rounds_otherwise) == [[7, 7]] * 2
