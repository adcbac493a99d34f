"""What PyTorch's users do in a training loop."""

import contextlib
import gc
import itertools
import math
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import (
    BATCH,
    DEVICE,
    TABLES,
    assert_same,
    batch_of,
    everything,
    loss_of,
    spec_of,
    tables_of,
    train,
    twins,
)


def batches(count, **sizes):
    return [batch_of(seed, **sizes) for seed in range(count)]


@pytest.fixture(params=["plain", "prefetched"])
def feed(request):
    """Each habit must hold with and without the loader's wrapper."""
    return lambda tables, items: tables.prefetch(items) if request.param == "prefetched" else items


def towers(tables, batch):
    user = tables({name: batch[name] for name in ("user", "history")})
    return loss_of(user) * tables({"target": batch["target"]})["target"].sum().cos()


def negatives(tables, batch):
    others = (batch["target"].repeat(3) * 7 + 1) % 300
    return loss_of(tables(batch)) - loss_of(tables({"target": others})) / 2


def same_twice(tables, batch):
    return loss_of(tables(batch)) + loss_of(tables(batch)).sin()


def with_a_look(tables, batch):
    loss = loss_of(tables(batch))
    with torch.no_grad():
        tables(batch_of(99))
    return loss


def unused_outputs(tables, batch):
    outputs = tables(batch)
    keep = "history" if int(batch["user"][0]) % 2 else "target"
    return loss_of({name: outputs[name] for name in ("user", keep)})


@pytest.mark.parametrize("loss", [towers, negatives, same_twice, with_a_look, unused_outputs])
@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_several_calls_make_one_update(optimizer, loss, feed):
    ours, plain = twins(optimizer)
    train(ours, plain, feed(ours, batches(5)), loss)
    assert ours.step == 5


def test_towers_share_their_prefetched_batch():
    ours, plain = twins()
    train(ours, plain, ours.prefetch(batches(5)), towers)
    assert (ours.counters().batches, ours.counters().prepended_batches) == (5, 0)


@pytest.mark.parametrize("mode", ["eval", "no_grad", "inference_mode", "requires_grad_"])
def test_modes_that_do_not_train(mode, feed):
    ours, plain = twins()
    before = everything(ours)
    ours.train(mode != "eval").requires_grad_(mode != "requires_grad_")
    factor = torch.ones((), device=DEVICE, requires_grad=True)
    with getattr(torch, mode, contextlib.nullcontext)():
        for batch in feed(ours, batches(3)):
            outputs = ours(batch)
            torch.testing.assert_close(outputs, plain(batch))
            if torch.is_grad_enabled():
                (loss_of(outputs) * factor).backward()
    assert everything(ours) == before
    train(ours.train().requires_grad_(), plain, feed(ours, batches(3)))


def test_the_mode_may_change_after_a_batch_was_prefetched():
    ours, plain = twins()
    for step, batch in enumerate(ours.prefetch(batches(8))):
        if step % 3 == 1:
            ours.eval()(batch)
        else:
            train(ours.train(), plain, [batch])


def test_a_frozen_table(feed):
    ours, plain = twins()
    for step, batch in enumerate(feed(ours, batches(6))):
        ours.set_frozen("item", step in (2, 3))
        plain.tables["item"].requires_grad_(step not in (2, 3))
        train(ours, plain, [batch], negatives)


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adam"])
def test_accumulation(optimizer, feed):
    ours, plain = twins(optimizer)
    for step, batch in enumerate(feed(ours, batches(9))):
        last = step % 3 == 2
        with contextlib.nullcontext() if last else ours.accumulate():
            loss_of(ours(batch)).backward()
        loss_of(plain(batch)).backward()
        if last:
            plain.step()
        assert_same(ours, plain)
    assert ours.step == 3
    assert ours.counters().tables["user"].lookups == 9 * BATCH


def test_accumulation_keeps_its_own_copy_of_reused_tensors():
    ours, plain = twins()
    ids = torch.zeros(BATCH, dtype=torch.int64, device=DEVICE)
    gradient = torch.zeros(BATCH, 8, device=DEVICE)
    for step in range(3):
        with ours.accumulate() if step < 2 else contextlib.nullcontext():
            for tables in (ours, plain):
                tables({"user": ids.fill_(step)})["user"].backward(gradient.fill_(step - 1.5))
    plain.step()
    assert_same(ours, plain)


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer", "fused"])
def test_any_zero_grad_drops_an_abandoned_sum_but_clipping_does_not(owner, to_none):
    ours, plain = twins()
    owners = {
        "model": torch.nn.Sequential(ours),
        "optimizer": torch.optim.SGD(ours.parameters()),
        "fused": ours.optimizer,
    }
    with ours.accumulate():
        loss_of(ours(batch_of(0))).backward()
        owners[owner].zero_grad(to_none)
        for tables in (ours, plain):
            loss_of(tables(batch_of(1))).backward()
        torch.nn.utils.clip_grad_norm_(ours.parameters(), 1)
    train(ours, plain, [batch_of(2)])


@pytest.mark.parametrize("mode", [torch.inference_mode, contextlib.nullcontext])
def test_a_prefetched_batch_that_is_changed_behind_its_version_is_looked_up_again(mode):
    ours, plain = twins()
    with mode():
        for batch in ours.prefetch(batch_of(seed) for seed in range(3)):
            ids = batch["target"]
            (ids.data if ids.is_cpu else ids).clamp_(max=9)
            torch.testing.assert_close(ours(batch), plain(batch))


def test_ids_that_are_overwritten_before_backward_are_refused():
    ours = tables_of()
    ids = batch_of(0)["user"]
    loss = loss_of(ours({"user": ids}))
    ids += 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_twice_and_late(feed):
    ours, plain = twins("sgd")
    for batch in feed(ours, batches(3)):
        sums = [
            [sum(map(torch.sum, t(b).values())) for b in (batch, batch_of(9))]
            for t in (ours, plain)
        ]
        for index in (0, 1, 0):
            for own in sums:
                own[index].backward(retain_graph=True)
            plain.step()
    assert_same(ours, plain)


def test_autograd_grad_and_a_failed_pass_train_nothing():
    weighted = [{**TABLES[0], "weighted": True}]
    ours, plain = twins("sgd", weighted)
    ids = batch_of(0)["user"], torch.arange(BATCH + 1, device=DEVICE)
    weights = torch.ones(BATCH, device=DEVICE, requires_grad=True)
    found = [
        torch.autograd.grad(loss_of(t({"user": (*ids, weights)})), weights) for t in (ours, plain)
    ]
    torch.testing.assert_close(*found)

    failing = weights * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(ours({"user": (*ids, failing)})).backward()
    assert ours.step == 0
    train(ours, plain, [{"user": (*ids, weights)}])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant, feed):
    def loss(tables, batch):
        value = torch.ones((), device=DEVICE, requires_grad=True)
        for name in ("history", "target"):

            def stage(x, name=name):
                return (x * loss_of(tables({name: batch[name]})) / 50).sin()

            value = checkpoint(stage, value, use_reentrant=reentrant)
        return value + loss_of(tables({"user": batch["user"]}))

    ours, plain = twins("sgd")
    train(ours, plain, feed(ours, batches(3)), loss)
    assert ours.step == 3


def test_short_empty_and_huge_batches(feed):
    ours, plain = twins()
    sizes = [(BATCH, 5), (3, 5), (0, 5), (BATCH, 0), (BATCH, 400), (50 * BATCH, 5), (BATCH, 5)]
    train(ours, plain, feed(ours, [batch_of(i, *size) for i, size in enumerate(sizes)]))
    assert ours.counters().oversize_batches == 2


def test_prefetching_changes_no_bit():
    pruning = {"physical_rows": 100, "interval": 3, "sample_interval": 1}
    spec = spec_of([TABLES[0], {**TABLES[1], "pruning": pruning}], prefetch_depth=2, lookahead=4)
    states = []
    for wrap in (lambda _, items: items, lambda tables, items: tables.prefetch(items)):
        ours = tables_of(spec)
        for step, batch in enumerate(wrap(ours, batches(20))):
            (negatives(ours, batch) if step % 4 == 1 else loss_of(ours(batch))).backward()
        states.append(everything(ours))
    assert states[0] == states[1]
    assert ours.counters().tables["item"].reassigned_rows > 0


def test_loops_that_stop_skip_nest_or_change_their_batches():
    ours, plain = twins()
    loader = ours.prefetch(batches(7))
    assert len(loader) == 7
    train(ours, plain, itertools.islice(loader, 2))
    train(ours, plain, itertools.islice(loader, 1, None, 2))
    for batch in itertools.islice(loader, 3):
        with torch.no_grad():
            for held_out in ours.prefetch([batch_of(50), batch_of(51)]):
                torch.testing.assert_close(ours(held_out), plain(held_out), rtol=1e-3, atol=1e-3)
        batch["target"] //= 2
        train(ours, plain, [batch])

    # After a stopped loop, batches without the wrapper soon get the planned buffers back.
    train(ours, plain, batches(20))
    prepended = ours.counters().prepended_batches
    train(ours, plain, batches(2))
    assert ours.counters().prepended_batches == prepended


def test_a_data_loader_with_workers():
    ours, plain = twins()
    samples = [({"user": i % 60, "target": i}, float(i)) for i in range(100)]
    loader = torch.utils.data.DataLoader(samples, BATCH, num_workers=1)
    train(ours, plain, (ids for ids, _ in ours.prefetch(loader)))
    assert (ours.step, ours.counters().prepended_batches) == (7, 0)


def test_a_loaders_failure_comes_after_its_good_batches():
    def loader():
        yield from batches(3)
        raise OSError("the disk is gone")

    ours, plain = twins()
    with pytest.raises(OSError, match="the disk is gone"):
        train(ours, plain, ours.prefetch(loader()))
    assert ours.step == 3


def test_schedulers():
    ours, plain = twins("adam")
    schedule = torch.optim.lr_scheduler.LambdaLR
    schedulers = [schedule(t.optimizer, lambda step: step / (1 + step**2)) for t in (ours, plain)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch in batches(4):
            train(ours, plain, [batch])
            for scheduler in schedulers:
                scheduler.step()


def test_autocast():
    dense = torch.nn.Linear(8, 3, device=DEVICE)

    def loss(tables, batch):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return dense(tables(batch)["user"]).float().sum()

    train(*twins("sgd"), batches(2), loss)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_grad_scaler_is_followed_and_told(optimizer, feed):
    ours, plain = twins(optimizer)
    scalers = [torch.amp.GradScaler(DEVICE.type, growth_interval=2) for _ in range(2)]
    dense = torch.nn.Parameter(torch.ones((), device=DEVICE))
    dense_optimizer = torch.optim.SGD([dense, *ours.parameters()], lr=0.1)
    for step, batch in enumerate(feed(ours, batches(6))):
        for tables, scaler in zip((ours, plain), scalers, strict=True):
            outputs = tables(batch)
            if step == 2:
                outputs["user"].register_hook(lambda gradient: gradient * math.inf)
            scaler.scale(loss_of(outputs) + (dense if tables is ours else 0)).backward()
        scalers[0].step(dense_optimizer)
        dense_optimizer.zero_grad()
        plain.step(scalers[1])
        for scaler in scalers:
            scaler.update()
        assert bool(ours.found_overflow) == (step == 2)
        assert scalers[0].get_scale() == scalers[1].get_scale()
    assert_same(ours, plain)
    assert dense.item() == pytest.approx(0.5)
    assert ours.counters().skipped_steps == 1


@pytest.mark.parametrize("spoiled_pass", [0, 1])
def test_an_overflow_in_the_dense_model_alone_skips_the_tables_step_and_no_later_one(spoiled_pass):
    ours, plain = twins("sgd")
    scaler = torch.amp.GradScaler(DEVICE.type)
    never_cleared = torch.nn.Parameter(torch.ones((), device=DEVICE))
    for step in range(2):
        for index, batch in enumerate(batches(2)):
            factor = 1e38 if (step, index) == (0, spoiled_pass) else 1
            with ours.accumulate() if index == 0 else contextlib.nullcontext():
                scaler.scale(loss_of(ours(batch)) + never_cleared * factor).backward()
        scaler.update()
        assert bool(ours.found_overflow) == (step == 0)
    sum(loss_of(plain(batch)) for batch in batches(2)).backward()
    plain.step()
    assert_same(ours, plain)


def test_a_loss_scale_and_clipping_by_hand():
    ours, plain = twins("sgd")
    ours.optimizer.param_groups[0].update(loss_scale=512, max_gradient=0.5)
    (512 * loss_of(ours(batch_of(0)))).backward()
    loss_of(plain(batch_of(0))).backward()
    torch.nn.utils.clip_grad_value_(plain.parameters(), 0.5)
    plain.step()
    assert_same(ours, plain)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_a_loss_that_is_not_finite_spoils_no_weight(optimizer):
    ours = tables_of(spec_of(optimizer=optimizer))
    before = everything(ours)
    with pytest.warns(RuntimeWarning, match="not finite"):
        for batch in batches(2):
            (loss_of(ours(batch)) * math.nan).backward()
            rejected = ours.counters().tables["user"].rejected_values
    assert rejected == 8 * sum(len(batch["user"].unique()) for batch in batches(2))
    assert {**everything(ours), "progress": 0} == {**before, "progress": 0}


@pytest.mark.parametrize("loss", [lambda tables, batch: loss_of(tables(batch)), negatives])
def test_compile_takes_the_whole_graph(loss, feed):
    torch.compiler.reset()
    ours, plain = twins("adam")
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    items = [*batches(3), batch_of(3, 5)]
    train(ours, plain, feed(ours, items), lambda t, b: (compiled if t is ours else loss)(t, b))
    assert ours.counters().prepended_batches == 0 or loss is negatives


def test_compile_around_a_whole_step():
    torch.compiler.reset()
    ours, plain = twins()

    def step(tables, batch):
        loss_of(tables(batch)).backward()

    compiled = torch.compile(step, backend="aot_eager")
    for batch in batches(2):
        compiled(ours, batch)
        step(plain, batch)
        plain.step()
    assert_same(ours, plain)


def test_compile_with_inductor_and_learned_weights():
    ours, plain = twins("sgd", [{**TABLES[0], "weighted": True}])
    offsets = torch.arange(0, BATCH + 1, 2, device=DEVICE)

    def loss(tables, ids, logits):
        return loss_of(tables({"user": (ids + 1, offsets, logits.sigmoid())}))

    gradients = []
    for tables, function in ((ours, torch.compile(loss, fullgraph=True)), (plain, loss)):
        logits = torch.linspace(-1, 1, BATCH, device=DEVICE).requires_grad_()
        function(tables, batch_of(0)["user"] // 2, logits).backward()
        gradients.append(logits.grad)
    plain.step()
    torch.testing.assert_close(*gradients)
    assert_same(ours, plain)


def test_dropping_the_module_frees_its_tables_at_once():
    gc.disable()
    try:
        ours = tables_of()
        loss_of(ours(batch_of(0))).backward()
        lanes = weakref.ref(ours._lanes)
        del ours
        assert lanes() is None
    finally:
        gc.enable()
