"""The module that release 0.1 exported as tests/promises/program-0.1.pt2.

It calls every op, in both forms, and leaves `scale`, `eps` and `dt_max` to their defaults, which
the program holds as zeros.
"""

import torch

import linrec


def inputs():
    def wave(*shape):
        return torch.arange(float(torch.Size(shape).numel())).sin().view(shape)

    return wave(1, 5, 2, 4) / 100, wave(2, 4).requires_grad_(), wave(3, 2, 4, 4), wave(1, 8, 3)


class Layers(torch.nn.Module):
    def forward(self, x, weight, pool, history):
        rows, gates, rate = x.flatten(2), x[..., 0].sigmoid(), -x[0, 0, :, 0].exp()
        fixed, slots = weight.detach().flatten(), torch.tensor([2])
        in_pool = dict(state_in=pool, state_out=pool, slots_in=slots, slots_out=slots)
        rates, taps = -fixed.exp(), torch.outer(fixed, fixed[:4])
        layer = dict(in_weight=torch.outer(fixed.repeat(4)[:26], fixed), A=rate, D=rate)
        layer.update(conv_weight=taps.repeat(2, 1), dt_bias=rate, norm_weight=fixed)
        return (
            linrec.gated_delta(q=x, k=x, v=x, beta=gates, **in_pool),
            *linrec.ssd(x=x, dt=gates, A=rate, B=x, C=x, return_state=True),
            linrec.rms_norm(x=x, weight=weight),
            linrec.causal_conv(x=rows, weight=taps, bias=weight.flatten(), state_in=history),
            linrec.selective_scan(x=rows, dt=rows, A=-taps.exp(), B=x, C=x, dt_softplus=True),
            linrec.wkv4(k=rows, v=rows, log_decay=rates, bonus=fixed),
            linrec.token_shift(x=x, prev_weight=gates, curr_weight=gates),
            linrec.linear(x=rows, weight=taps.T),
            linrec.mamba2(x=rows, **layer, out_weight=torch.outer(fixed, fixed), groups=1),
        )
