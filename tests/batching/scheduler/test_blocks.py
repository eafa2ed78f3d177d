from busload.batching.scheduler.blocks import BlockPool, hash_block


def published(pool, *keys):
    blocks = pool.take(len(keys))
    for block, key in zip(blocks, keys, strict=True):
        pool.publish(block, key, None, ())
    return blocks


def test_the_same_tokens_after_another_prefix_have_another_key():
    assert hash_block(hash_block(b"", [1]), [3]) != hash_block(hash_block(b"", [2]), [3])


def test_a_shared_block_is_free_only_when_its_last_holder_lets_go():
    pool = BlockPool(2, 4)
    blocks = published(pool, b"a")
    pool.share(pool.find([b"a"]))
    pool.release(blocks)
    assert pool.free == 1
    pool.release(blocks)
    assert pool.free == 2


def test_only_an_unbroken_prefix_is_found():
    pool = BlockPool(2, 4)
    first, _ = published(pool, b"a", b"c")
    assert pool.find([b"a", b"b", b"c"]) == [first]


def test_blank_blocks_go_first_and_then_the_end_of_the_oldest_prefix():
    pool = BlockPool(4, 4)
    old, new = published(pool, b"a", b"b"), published(pool, b"c")
    pool.release(old)
    pool.release(new)
    pool.take(1)
    assert pool.find([b"a", b"b"]) == old
    pool.take(1)
    assert pool.find([b"a", b"b"]) == old[:1]
    assert pool.find([b"c"]) == new
