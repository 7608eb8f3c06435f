"""After any exception the next call works. A failure here is a crash, so each has a process."""

import pytest

from tests.processes import python


@pytest.mark.parametrize("backend", ["native", "fallback"])
def test_after_errors_of_mindspore_and_interrupts(backend, tmp_path):
    python(
        """
        import gc, resource, sys
        from mindspore_fused._runtime import without_amp

        def assert_it_works():
            assert abs(msf.ops.gelu(x).asnumpy()[0] - 0.8413) < 1e-4
            assert (x + x).dtype == ms.float32

        # Out of memory, inside each op.
        one, size = ms.ops.ones((1, 1, 1, 1)), 2**19
        calls = [
            msf.ops.gelu,
            lambda t: msf.ops.layer_norm(t, size),
            lambda t: msf.ops.attention(t, t, t),
            lambda t: msf.ops.clip_by_global_norm(t),
            lambda t: msf.ops.global_norm([t]),
        ]
        assert_it_works()
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**31, -1))
        for call in calls * 2:
            try:
                # Read inside, so that the error surfaces in our call however late it comes.
                without_amp(lambda: call(one.broadcast_to((1, 1, size, size))).asnumpy())
            except RuntimeError:
                assert_it_works()
            else:
                sys.exit("a terabyte was allocated")
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))

        # Caught inside Cells under amp, which then pop their own modes.
        class Catching(ms.nn.Cell):
            def construct(self, x):
                try:
                    without_amp(lambda: ms.ops.matmul(x, ms.ops.ones(3)).asnumpy())
                except (RuntimeError, ValueError):
                    return x
        for _ in range(3):
            ms.nn.SequentialCell(Catching()).to_float(ms.float16)(x).asnumpy()
            assert_it_works()

        # Ctrl-C at every tenth line that a step runs in the package.
        model = ms.nn.Dense(2, 2)
        lars = msf.nn.LARS(ms.nn.Momentum(model.trainable_params(), 0.1, 0.9))
        ema, grads = msf.nn.EMA(model, 0.5, None, 1), (ms.ops.ones((2, 2)), x)
        def step():
            lars(msf.ops.clip_by_global_norm(grads))
            ema.update()
        def interrupt(frame, event, _):
            global lines_left
            if "mindspore_fused" not in frame.f_code.co_filename:
                return None
            lines_left -= event == "line"
            if lines_left == 0:
                raise KeyboardInterrupt
            return interrupt
        step()
        gc.freeze()
        for lines in range(1, 10**5, 10):
            lines_left = lines
            sys.settrace(interrupt)
            try:
                step()
                break
            except KeyboardInterrupt:
                assert_it_works()
            finally:
                sys.settrace(None)
        assert lines > 300
        ms.save_checkpoint(ema, "after.ckpt")
        assert np.isfinite(ms.load_checkpoint("after.ckpt")["ema.weight"].asnumpy()).all()
        """,
        cwd=tmp_path,
        MINDSPORE_FUSED_BACKEND=backend,
    )


def test_our_own_errors_leave_amp_on():
    python("""
        class Catching(ms.nn.Cell):
            def construct(self, x):
                msf.explain(msf.ops.gelu, x)
                w, v = (ms.Parameter(x, name) for name in "wv")
                for velocity, lr in ((v, -1.0), (v.set_data(w), 1.0)):
                    try:
                        msf.ops.lars_update([w], [x], [velocity], lr)
                    except ValueError:
                        continue
                    raise SystemExit("it was not refused")
                return x * x
        assert Catching().to_float(ms.float16)(x).dtype == ms.float16
        assert (x * x).dtype == ms.float32
    """)


def test_the_handler_of_ctrl_c_is_left_as_it_was():
    python("""
        import ctypes
        def handler():
            action = (ctypes.c_uint64 * 32)()
            ctypes.CDLL(None).sigaction(2, None, action)
            return action[0]
        pythons = handler()
        (x + 1).asnumpy()
        mindspores = handler()
        msf.nn.EMA(ms.nn.Dense(1, 1), update_every=1).update()
        assert handler() == mindspores != pythons
    """)
