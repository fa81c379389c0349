"""The words that identifiers are made of. A name keeps to one topic, which decides what `con` means."""

VERBS = "get set add remove find check update create reset count read write parse load store compute"
ADJECTIVES = "next previous current first last maximum minimum total default temporary initial pending"
TOPICS = {
    "network": """address broadcast certificate channel client connection cookie domain gateway handshake
        header host latency message packet port protocol proxy request response route server session
        socket""",
    "compiler": """argument assembly branch character comment condition constant declaration expression
        function grammar instruction keyword label literal macro operator parameter procedure register
        scope statement symbol token""",
    "database": """aggregate backup column commit constraint cursor database document field index join
        journal migration partition primary query record relation replica result schema sequence table
        transaction""",
    "graphics": """angle bitmap camera canvas color contrast depth fragment frame geometry height image light
        material mesh pixel polygon projection resolution scene shader texture transform vertex""",
    "learning": """accuracy activation attention batch checkpoint classifier convolution dataset decoder
        dimension embedding encoder epoch feature gradient layer logit matrix model optimizer prediction
        probability sample tensor""",
    "commerce": """account amount balance basket catalog charge contract coupon currency customer delivery
        discount invoice merchant order payment price product quantity receipt refund shipment
        subscription vendor""",
    "system": """allocator buffer command configuration context descriptor device directory driver environment
        handle interrupt kernel memory mutex permission pointer process resource scheduler semaphore signal
        thread timer""",
}
#: Customary short forms that no rule gives.
CUSTOMARY = {
    "buffer": "buf", "context": "ctx", "count": "cnt", "database": "db", "function": "fn", "image": "img",
    "index": "idx", "message": "msg", "packet": "pkt", "pixel": "px", "pointer": "ptr", "quantity": "qty",
    "statement": "stmt", "temporary": "tmp", "transaction": "txn", "configuration": "cfg",
}  # fmt: skip

WORDS = sorted({*VERBS.split(), *ADJECTIVES.split(), *" ".join(TOPICS.values()).split()})
