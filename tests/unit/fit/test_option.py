import shlex

import pytest

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.fit.option import find_varied
from windtunnel.runtime import Job


@pytest.mark.parametrize(
    ("option", "arguments", "expected", "given"),
    [
        ("--batch-size", "--lr 3", "--lr 3 --batch-size=7", None),
        ("--batch-size", "--batch-size 32 --lr 3", "--batch-size 7 --lr 3", 32),
        ("--batch-size", "--batch-size=32", "--batch-size=7", 32),
        ("--batch-size", "--batch_size 32", "--batch_size 7", 32),
        ("--batch-size", "--batch-size 2 --batch-size=4", "--batch-size 7 --batch-size=7", 4),
        ("--batch-size", "--batch-size-eval 9", "--batch-size-eval 9 --batch-size=7", None),
        ("--batch-size", "--batch-size auto", "--batch-size 7", None),
        ("--batch-size", "--batch-size -1", "--batch-size 7", None),
        ("--batch-size", "data -- rest", "data --batch-size=7 -- rest", None),
        ("--batch-size=16", "", "--batch-size=7", 16),
        (" --data.batch_size ", "fit", "fit --data.batch_size=7", None),
        ("-b", "data", "data -b 7", None),
        ("-b", "-b32 data", "-b7 data", 32),
        ("data.batch=", "lr=3", "lr=3 data.batch=7", None),
        ("data.batch=", "+data.batch=8 dataXbatch=3", "+data.batch=7 dataXbatch=3", 8),
        ("+batch=", "", "+batch=7", None),
        ("SOLVER.BATCH", "--opts SOLVER.BATCH 16", "--opts SOLVER.BATCH 7", 16),
        ("{}", "--train {} --eval={} '{\"n\": {}}'", "--train 7 --eval=7 '{\"n\": 7}'", None),
        ("--shape={}x3", "--lr 3", "--lr 3 --shape=7x3", None),
        ("--shape={}x3", "--shape={}x3", "--shape=7x3", None),
    ],
)
def test_the_value_goes_where_the_script_reads_it(option, arguments, expected, given):
    varied = find_varied(option, Job(None, "train", tuple(shlex.split(arguments))))
    assert (list(varied.at(7).arguments), varied.given) == (shlex.split(expected), given)


@pytest.mark.parametrize(
    ("option", "arguments", "words"),
    [
        ("", "", "--fit takes"),
        ("32", "", "--fit takes"),
        ("batch", "", "Did you mean --fit=--batch or --fit=batch=?"),
        ("{}", "--batch 3", "needs a {}"),
        ("--amp", "--amp --lr 3", "has no value"),
    ],
)
def test_an_option_with_no_place_for_a_value_is_refused(option, arguments, words):
    with pytest.raises(InputError) as raised:
        find_varied(option, Job(None, "train", tuple(shlex.split(arguments))))
    assert words in str(raised.value)
