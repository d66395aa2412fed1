import pytest

from kernelagent.agent.llm.interface import OutOfReplies
from kernelagent.agent.llm.stored_replies import StoredReplies
from kernelagent.errors import UsageError
from kernelagent.prompts.reply import MAX_REPLY_CHARACTERS, read_reply
from kernelagent.runs.exchange import Request


def text_of(replies, number):
    return replies.complete(Request(id="a", number=number, messages=[])).text


def test_the_requests_number_picks_the_file_in_natural_order(tmp_path):
    for name in ("10.txt", "2.txt", "last.md", "1_b.txt", ".hidden"):
        (tmp_path / name).write_text(name)
    (tmp_path / "3").mkdir()
    replies = StoredReplies(tmp_path)
    assert replies.limit == 4
    assert [text_of(replies, number) for number in (4, 3, 2, 1)] == ["last.md", "10.txt", "2.txt", "1_b.txt"]
    with pytest.raises(OutOfReplies):
        text_of(replies, 5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_one_file_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "reply").write_bytes("é\r\nb".encode(encoding))
    assert text_of(StoredReplies(tmp_path / "reply"), 1) == "é\nb"


def test_odd_bytes_are_replaced(tmp_path):
    (tmp_path / "reply").write_bytes(b"a\xffb")
    assert text_of(StoredReplies(tmp_path), 1) == "a\ufffdb"


@pytest.mark.parametrize("name", ["", "missing"])
def test_no_replies(tmp_path, name):
    with pytest.raises(UsageError, match="no replies"):
        StoredReplies(tmp_path / name)


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "reply").open("wb") as file:
        file.truncate(1 << 28)
    text = text_of(StoredReplies(tmp_path), 1)
    assert len(text) == MAX_REPLY_CHARACTERS + 1
    assert "limit" in read_reply(text).problem
