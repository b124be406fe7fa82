"""Clouds in fleet files, and catalogues of prices."""

import pytest

from gpufleet import InputError, read_fleet

from support.build import write

OWNED = "clusters: [{name: a, nodes: [{count: 1, gpus: 8}]}]\n"
CATALOGUE = """\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,SpotPrice,Region,AvailabilityZone
big,A100,8.0,96,1152,32.77,,east,east-a
big,A100,8.0,96,1152,30.0,35.5,west,west-a
unpriced,A100,4,48,576,,,east,east-a
host,,,8,30,0.5,0.1,east,east-a
,V100,2,,,5.0,1.5,east,east-a
"""


def cloud_of(entry, catalogue=CATALOGUE):
    write("prices.csv", catalogue)
    return read_fleet(write("fleet.yaml", f"{OWNED}clouds:\n  - {{name: c, {entry}}}\n")).clouds[0]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("gpu_type: a100", ("big", 8, 30.0, None)),
        ("gpu_type: A100, region: east", ("big", 8, 32.77, None)),
        ("gpu_type: A100, region: west-a, spot_lifetime: 12h", ("big", 8, 30.0, 35.5)),
        ("gpu_type: V100, host: host, spot_lifetime: 12h", ("host+2xV100", 2, 5.5, 1.6)),
    ],
)
def test_a_catalogue_gives_each_machine_its_lowest_price(entry, expected):
    (found,) = cloud_of(f"catalogue: prices.csv, {entry}").instances
    assert (found.name, found.gpus, found.price, found.spot_price) == expected


def test_columns_may_come_in_any_order():
    turned = "\n".join(",".join(reversed(line.split(","))) for line in CATALOGUE.splitlines())
    assert cloud_of("catalogue: prices.csv, gpu_type: A100", turned) == cloud_of(
        "catalogue: prices.csv, gpu_type: A100"
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("price_per_gpu_hour: -2", r"fleet\.yaml, line 3.*price_per_gpu_hour.*cannot be negative"),
        ("instances: [{gpus: 8, price: -1}]", r"line 3.*cannot be negative"),
        ("instances: [{gpus: 8}]", "give it a price"),
        ("capacity: 8", "exactly one of"),
        ("spot_price_per_gpu_hour: 1", "need a spot_lifetime"),
        ("catalogue: prices.csv", "say which gpu_type"),
        ("catalogue: prices.csv, gpu_type: H100", r"prices\.csv: it has no price for GPUs of type 'H100'"),
        ("catalogue: prices.csv, gpu_type: A100, region: north", "nothing is listed in 'north'"),
        ("catalogue: prices.csv, gpu_type: V100", "listed apart from their hosts"),
        ("catalogue: absent.csv, gpu_type: A100", r"absent\.csv"),
    ],
)
def test_a_wrong_cloud_is_refused_with_the_cause(entry, message):
    with pytest.raises(InputError, match=message):
        cloud_of(entry)


def test_a_negative_price_in_a_catalogue_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"prices\.csv, line 3.*-30"):
        cloud_of("catalogue: prices.csv, gpu_type: A100", CATALOGUE.replace("30.0", "-30.0"))


def test_a_price_of_zero_in_a_catalogue_means_not_on_offer():
    header = "InstanceType,AcceleratorName,AcceleratorCount,Price,SpotPrice,Region\n"
    write("prices.csv", header + "big,A100,8,0.0,0,north\nbig,A100,8,32,,south\nsmall,A100,1,0,,north\n")
    cloud = "{name: sky, catalogue: prices.csv, gpu_type: A100, spot_lifetime: 1h}"
    fleet = read_fleet(write("f.yaml", f"clusters: [{{name: c, nodes: [{{count: 1, gpus: 8}}]}}]\nclouds: [{cloud}]"))
    assert [(each.name, each.price, each.spot_price) for each in fleet.clouds[0].instances] == [("big", 32, None)]


def test_a_host_with_no_price_is_not_on_offer_unless_it_is_free_everywhere():
    header, entry = CATALOGUE.partition("\n")[0], "catalogue: prices.csv, gpu_type: V100, host: host"

    def priced(*hosts):
        rows = (f"host,,,8,30,{price},,r{n},z\n,V100,2,,,5,,r{n},z\n" for n, price in enumerate(hosts))
        return [each.price for each in cloud_of(entry, f"{header}\n{''.join(rows)}").instances]

    assert (priced(0, "", 0.5), priced(0, 0)) == ([5.5], [5])
    with pytest.raises(InputError, match="no zone has both 'host' and V100 GPUs at a price"):
        priced("")
