"""Time and peak memory as the samples grow, and for an ImageNet model. Each in a new process."""

import resource

from cases import in_new_process, load, machine, parser, timed

import feint

CASES = [
    ("mnist_2conv_pgd", 1, 0.3),
    ("mnist_2conv_pgd", 1000, 0.3),
    ("mnist_2conv_pgd", 10_000, 0.3),
    ("timm/resnet50.a1_in1k", 200, 4 / 255),
]


def measure(options, name, count, eps):
    case = load(options.folder, name, count, device=options.device)
    report, seconds = timed(feint.evaluate, *case, feint.Linf(eps))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"| {name} | {count} | {report.robust_accuracy:.1%} | {seconds:.1f} | {gigabytes:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine(options.device))
    print("| Model | Samples | Robust accuracy | Seconds | Peak GB of the process |", flush=True)
    for case in CASES:
        if options.only in case[0]:
            in_new_process(measure, options, *case)
