#!/usr/bin/env bash
# Regenerates the files that libsndfile cannot write, and ffmpeg's decoding of each as FILE.f32.
set -euo pipefail
cd "$(dirname "$0")"

encode() {
  local chirp='aevalsrc=0.5*sin(2*PI*(200+900*t)*t):s=8000:d=0.3'
  ffmpeg -y -v error -f lavfi -i "$chirp" -bitexact "${@:2}" "$1"
  ffmpeg -y -v error -i "$1" -f f32le "$1.f32"
}

# Perceptual noise substitution is random, so decoders disagree on it.
encode aac.m4a -aac_pns 0
encode fragmented.m4a -aac_pns 0 -movflags frag_keyframe+empty_moov
encode alac.m4a -c:a alac -sample_fmt s16p
encode flac.oga -c:a flac -sample_fmt s16
encode no_xing.mp3 -q:a 2 -write_xing 0
