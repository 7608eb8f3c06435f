"""A small training job. Tests call `train`, or run the file as the process of a worker."""

import argparse
import os
import signal
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import communication, mint, nn

import mindspore_fused as msf

ROWS, CLASSES = 32, 8
loss_fn = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


def network():
    rng = np.random.default_rng(0)
    first, second = (ms.Tensor(rng.normal(0, 0.3, s), ms.float32) for s in [(16, 4), (CLASSES, 16)])
    return nn.SequentialCell(
        nn.Dense(4, 16, first, "ones"), msf.nn.GELU(), nn.Dense(16, CLASSES, second, "ones")
    )


def arrays():
    x = np.random.default_rng(1).normal(size=(ROWS, 4)).astype(np.float32)
    return x, ((x[:, :3] > 0) @ [1, 2, 4]).astype(np.int32)


def dataset(batch=8, rank=0, workers=1):
    x, y = (values[rank::workers] for values in arrays())
    return ms.dataset.NumpySlicesDataset((x, y), ["x", "y"], shuffle=False).batch(batch // workers)


def model_for(net):
    lars = msf.nn.LARS(nn.Momentum(net.trainable_params(), 0.5, 0.9, 0.01), coefficient=0.05)
    return ms.Model(net, loss_fn, lars)


def fused_adamw(net):
    adamw = mint.optim.AdamW(net.trainable_params(), 0.01, eps=1e-4)
    ema = msf.nn.EMA(net, 0.8, update_after_step=1, update_every=1)
    return msf.nn.FusedOptimizer(adamw, clip_norm=0.5, ema=ema, skip_nonfinite=True)


class Kill(ms.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_step_end(self, run_context):
        if run_context.original_args().cur_step_num == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def train(directory, epochs, start_epoch=0, kill_at=None, rank=0, workers=1, **options):
    net = network()
    model = model_for(net)
    if start_epoch:
        ms.load_param_into_net(model.train_network, ms.load_checkpoint(f"{directory}/last.ckpt"))
    twin = options.pop("ema_network", None)
    callback = msf.train.EmaEvalCallBack(
        net, twin, dataset(), loss_fn, 0.8, start_epoch=start_epoch, directory=directory, **options
    )
    model.train(epochs - start_epoch, dataset(8, rank, workers), [callback, Kill(kill_at)])
    return net, callback


def train_fused(directory, epochs, start_epoch=0, kill_at=None, rank=0, workers=1):
    """With no callback of ours. Returns what `outcome` takes."""
    net = network()
    fused = fused_adamw(net)
    model = ms.Model(net, loss_fn, fused)
    if start_epoch:
        ms.load_checkpoint(f"{directory}/job-{start_epoch}_4.ckpt", model.train_network)
    saver = ms.ModelCheckpoint("job", str(directory), ms.CheckpointConfig(4))
    model.train(
        epochs, dataset(8, rank, workers), [saver, Kill(kill_at)], initial_epoch=start_epoch
    )
    return net, fused


def outcome(net, averaging):
    """Every weight and shadow in one vector."""
    tensors = [*net.get_parameters(), *averaging.ema.averaged_state().values()]
    return np.concatenate([t.asnumpy().ravel() for t in tensors])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--data-parallel", action="store_true")
    parser.add_argument("--fused", action="store_true")
    args = parser.parse_args()
    ms.set_context(mode=ms.GRAPH_MODE)
    rank, workers = 0, 1
    if args.data_parallel:
        communication.init()
        ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
        rank, workers = communication.get_rank(), communication.get_group_size()
    ended = (train_fused if args.fused else train)(
        args.directory / f"rank{rank}", 4, 0, args.kill_at, rank, workers
    )
    np.save(args.directory / f"outcome{rank}.npy", outcome(*ended))
