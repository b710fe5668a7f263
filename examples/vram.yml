name: VRAM
on: pull_request
permissions:
  contents: read
  pull-requests: write
# An earlier run that ends later must not overwrite the comment.
concurrency:
  group: vram-${{ github.ref }}
  cancel-in-progress: true
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      # It must list memkit, and take torch from PyPI: that is the CUDA build, and needs no GPU.
      - run: pip install -r requirements.txt
      - name: Gate
        run: |
          trap 'cp "$GITHUB_STEP_SUMMARY" "$RUNNER_TEMP/vram.md"' EXIT
          pytest --memkit-baseline=vram.json --benchmark-json=memory.json
      # The token of a pull request from a fork cannot write; the job summary has the same text.
      - name: Comment
        if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          cd "$RUNNER_TEMP"
          test -s vram.md || echo "memkit: the gate did not finish; see the job's log." > vram.md
          { echo "<!-- memkit -->"; cat vram.md; } > comment.md
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.user.login == "github-actions[bot]" and (.body | startswith("<!-- memkit -->"))'
          ids=$(gh api --paginate "$issues/$NUMBER/comments" --jq ".[] | select($ours) | .id")
          if [ -n "$ids" ]; then
            gh api --silent -X PATCH "$issues/comments/${ids%%[!0-9]*}" -F body=@comment.md
          else
            gh api --silent -X POST "$issues/$NUMBER/comments" -F body=@comment.md
          fi
      - if: ${{ !cancelled() && hashFiles('memory.json') != '' }}
        run: memkit report memory.json --baseline vram.json -o report.html
      - if: ${{ !cancelled() && hashFiles('report.html') != '' }}
        uses: actions/upload-artifact@v7
        with:
          name: vram-report
          path: report.html
