# @package _global_
# A row is 136 bytes of weights and Adagrad state, and a collisionless table spends at most 56 more on each.
# A hashed table need not, so at equal memory it gets 1.4 times the rows.
title: Collisions
schedule: {split: random, epochs: 10}
protocol: {name: collisions, table: collisionless, rows_per_id: null, merged: null}
variants:
  collisionless: ""
  MD5 at the paper's rates: protocol.table=md5 protocol.merged=[0.0773,0.0286]
  MD5, equal memory: protocol.table=md5 protocol.rows_per_id=1.4
  QR, equal memory: protocol.table=qr protocol.rows_per_id=1.4
  capped, half the memory: protocol.rows_per_id=0.5
  MD5, half the memory: protocol.table=md5 protocol.rows_per_id=0.7
  QR, half the memory: protocol.table=qr protocol.rows_per_id=0.7
