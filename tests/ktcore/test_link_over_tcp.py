"""CURVE links on loopback."""

from contextlib import closing

import pytest
import zmq

from ktcore.errors import UserError
from ktcore.link import Connection, Listener, PeerLost
from ktcore.link_keys import check_links, read_keys, write_new_keys
from ktcore.messages import Cancel, encode
from ktcore.settings import Settings
from ktcore.settings.service import TcpAddress
from tests.ktcore.test_link import PATIENCE_S, eventually, join, receive
from tests.ports import free_port


@pytest.fixture
def address(tmp_path):
    write_new_keys(tmp_path / "keys")
    return Settings(engine_url=f"localhost:{free_port()}", link_key_file=tmp_path / "keys").engine_address


def test_messages_cross_and_a_successor_is_found(address):
    with closing(Connection(address)) as connection:
        for _ in range(2):
            with closing(Listener(address)) as listener:
                # The listener speaks first, as between daemons: just after a loss, a send may still go to the old peer.
                eventually(lambda: connection.receive() == [] and listener.sockets[0].poll(0))
                peer = join(listener)
                assert listener.send(peer, Cancel("greeting"))
                assert receive(connection) == [Cancel("greeting")]
                assert connection.send(Cancel("answer"))
                assert receive(listener) == [(peer, Cancel("answer"))]
            assert receive(connection) == [PeerLost()]


def test_a_caller_with_other_keys_is_told_so(address, tmp_path, caplog):
    write_new_keys(tmp_path / "other")
    with (
        closing(Listener(address)) as listener,
        closing(Connection(TcpAddress(address.url, tmp_path / "other"))) as end,
    ):
        eventually(lambda: end.receive() == [] and "the same --link-key-file" in caplog.text)
        assert not end.send(Cancel("a"))
        assert listener.receive() == []


@pytest.mark.parametrize("knows_public_key", [False, True])
def test_a_caller_without_the_secret_is_not_heard(address, knows_public_key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        if knows_public_key:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = read_keys(address.key_file).public
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            stranger.connect(address.url)
            stranger.send(encode(Cancel("a")))  # before anyone listens: once refused, it would block for ever
            with closing(Listener(address)) as listener:
                assert monitor.poll(1000 * PATIENCE_S)
                stranger.disable_monitor()
                assert listener.receive() == []


def test_keys_are_required_private_and_never_overwritten(address):
    with pytest.raises(UserError, match="needs --link-key-file"):
        check_links(Settings(scheduler_url=address.url))
    assert address.key_file.stat().st_mode & 0o777 == 0o600
    with pytest.raises(UserError, match="File exists"):
        write_new_keys(address.key_file)


def test_a_damaged_key_file_is_named(address):
    text = address.key_file.read_text()
    for damaged in ("", text[:-10], text[: text.index("secret-key")], "secret-key"):
        address.key_file.write_text(damaged)
        with pytest.raises(UserError, match="does not hold a CURVE key pair"):
            read_keys(address.key_file)
