"""The fleet file's currency goes with every amount of money."""

import pytest

import gpufleet
from gpufleet import InputError, read_fleet
from gpufleet.report.wording import money

from support.build import command, trace_of, write

FLEET = """\
clusters: [{name: a, nodes: [{count: 1, gpus: 8}]}]
clouds: [{name: c, price_per_gpu_hour: 2.5}]
"""


@pytest.fixture
def in_euros():
    """One job must rent 8 GPUs for an hour, which costs 20."""
    trace_of([("first", 0, 3600, 8), ("second", 0, 3600, 8)])
    return f"trace.csv --fleet {write('fleet.yaml', f'{FLEET}currency: eur')}"


@pytest.mark.parametrize(
    ("amount", "currency", "written"),
    [
        (12.5, "USD", "$12.50"),
        (999.999, "EUR", "€1,000"),
        (-11520, "GBP", "-£11,520"),
        (-0.001, "USD", "$0"),
        (900, "CHF", "900.00 CHF"),
    ],
)
def test_an_amount_is_written_with_its_currency(amount, currency, written):
    assert money(amount, currency) == written


def test_the_default_is_dollars_and_a_code_has_three_letters():
    assert read_fleet(write("fleet.yaml", FLEET)).currency == "USD"
    with pytest.raises(InputError, match=r"line 3.*currency.*three letters"):
        read_fleet(write("fleet.yaml", f"{FLEET}currency: euros"))


@pytest.mark.parametrize("line", ["simulate {} --policy no-wait", "compare {} --policy no-wait", "optimum {}"])
def test_the_terminal_and_json_name_the_currency(capsys, in_euros, line):
    assert "€20.00" in command(capsys, line.format(in_euros)).out
    assert command(capsys, f"{line.format(in_euros)} --json").json["currency"] == "EUR"


def test_a_saved_run_and_a_sweep_keep_the_currency(capsys, in_euros):
    command(capsys, f"simulate {in_euros} --policy no-wait --no-report")
    assert "for €20.00" in gpufleet.why("second", "gpufleet-out")["story"][1]["text"]
    assert gpufleet.sweep("trace.csv", "fleet.yaml", ["no-wait"]).select("cloud_cost", "currency").row(0) == (20, "EUR")


def test_a_plan_takes_the_fleets_currency_and_refuses_another(capsys, in_euros):
    line = f"plan {in_euros} --goal mean_delay=0 --policy fifo --gpu-price 1 --repeats 1"
    assert "€11,520" in command(capsys, line).out
    assert "prices are in EUR" in command(capsys, f"{line} --currency USD").err
