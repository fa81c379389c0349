version: 1
name: minimal
description: One phase that leaves a metric, and an expectation about it.
sources: [hello.py]

params:
  who: world # change it with --set who=you

phases:
  hello:
    run: python hello.py ${{ params.who }}
    timeout: 1m
    expect: [metrics.letters > 0]
