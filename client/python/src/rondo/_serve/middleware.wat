;; A middleware for SMG, in WebAssembly's text format, which SMG compiles itself. It sees each
;; request before SMG checks the key. It adds a secret suffix to that key, and treats each field of
;; the body by the first rule that fits it. middleware.py makes and explains the rules, and fills in
;; the words in capitals.
(component
  (core module $code
    (memory (export "memory") 1)
    ;; The answer is a `modify` action, at address 0. Its list `headers-set` is at 8, with its
    ;; one header at 64, and its optional `body-replace` is at 32.
    (data (i32.const 0) "\02") (data (i32.const 8) "\40\00\00\00\01")
    (data (i32.const 64) "\81\00\00\00\0d")
    (data (i32.const 96) "\01\00\00\00\94\01") ;; The other answer: the action `reject`, with 404.
    (data (i32.const 128) "\0dauthorization")
    (data (i32.const 144) "\09x-api-key")
    (data (i32.const 160) "Bearer ")
    (data (i32.const 176) "\05:null")
    (data (i32.const 192) "{\"rid\":\"")
    (data (i32.const 208) "}\",")
    (data (i32.const 224) "KEY_SUFFIX") ;; 32 bytes.
    (data (i32.const 256) "\0a\"input\":[{")
    (data (i32.const 272) "\09\"input\":\"")
    (data (i32.const 288) "\19\"role\":\"user\",\"content\":\"")
    (data (i32.const 320) "\02}]")
    (data (i32.const 336) "MARKED_INPUT") ;; A list with the marker, up to its second item's brace.
    ;; Each rule is a prefix, a byte for its verdict, and an operand. A byte of length precedes the
    ;; first and the last. A table ends with an empty prefix, which fits all.
    (data (i32.const 512) "TABLES")
    (global $paths i32 (i32.const PATHS)) ;; The table for a request's path.
    (global $needs_key i32 (i32.const NEEDS_KEY))

    (global $free (mut i32) (i32.const 65536))
    (global $out (mut i32) (i32.const 0)) ;; Where the functions named $put write next.
    (global $fitted (mut i32) (i32.const 0)) ;; The end of the text that the latest prefix fitted.

    ;; What the rules have found. The first two are the addresses of messages.
    (global $refusal (mut i32) (i32.const 0))
    (global $needs_choice (mut i32) (i32.const 0))
    (global $makes_choice (mut i32) (i32.const 0))
    (global $carries (mut i32) (i32.const 0))
    (global $continues (mut i32) (i32.const 0))

    ;; Each request gets a new instance, so nothing is freed. A page to spare keeps reads in bounds.
    (func $allocate (param $bytes i32) (result i32)
      (global.get $free)
      (global.set $free (i32.and (i32.add (i32.add (global.get $free) (local.get $bytes)) (i32.const 7))
                                 (i32.const -8)))
      (drop (memory.grow (i32.sub (i32.add (i32.shr_u (global.get $free) (i32.const 16)) (i32.const 2))
                                  (memory.size)))))

    (func (export "allocate") (param i32 i32 i32) (param $bytes i32) (result i32)
      (call $allocate (local.get $bytes)))

    (func $next (param $at i32) (result i32) (i32.add (local.get $at) (i32.const 1)))

    (func $is (param $at i32) (param $c i32) (result i32)
      (i32.eq (i32.load8_u (local.get $at)) (local.get $c)))

    (func $is_space (param $at i32) (result i32) ;; Bytes 1 to 32. Unused memory is zeros.
      (i32.lt_u (i32.sub (i32.load8_u (local.get $at)) (i32.const 1)) (i32.const 0x20)))

    (func $past_text (param $at i32) (result i32) ;; The text follows its byte of length.
      (i32.add (call $next (local.get $at)) (i32.load8_u (local.get $at))))

    ;; Whether the text at $at starts with $prefix, but for white space outside strings.
    (func $fits (param $at i32) (param $prefix i32) (result i32) (local $end i32) (local $in_string i32)
      (local.set $end (call $past_text (local.get $prefix)))
      (loop $each
        (local.set $prefix (call $next (local.get $prefix)))
        (if (i32.eq (local.get $prefix) (local.get $end))
          (then (global.set $fitted (local.get $at)) (return (i32.const 1))))
        (loop $spaces
          (if (i32.gt_u (call $is_space (local.get $at)) (local.get $in_string))
            (then (local.set $at (call $next (local.get $at))) (br $spaces))))
        (local.set $in_string (i32.xor (local.get $in_string) (call $is (local.get $at) (i32.const 0x22))))
        (call $is (local.get $at) (i32.load8_u (local.get $prefix)))
        (local.set $at (call $next (local.get $at)))
        (br_if $each))
      (i32.const 0))

    ;; The address of the verdict of the first rule, from $rule on, that fits the text at $at.
    (func $find_verdict (param $at i32) (param $rule i32) (result i32)
      (loop $each
        (if (call $fits (local.get $at) (local.get $rule)) (then (return (call $past_text (local.get $rule)))))
        (local.set $rule (call $past_text (call $next (call $past_text (local.get $rule)))))
        (br $each))
      (unreachable))

    ;; The address of the first $c from $at on, or $end.
    (func $find (param $c i32) (param $at i32) (param $end i32) (result i32)
      (loop $each
        (if (i32.ge_u (local.get $at) (local.get $end)) (then (return (local.get $end))))
        (if (call $is (local.get $at) (local.get $c)) (then (return (local.get $at))))
        (local.set $at (call $next (local.get $at)))
        (br $each))
      (unreachable))

    ;; The address of the comma or the brace that ends the "key":value at $at, or $end.
    (func $find_field_end (param $at i32) (param $end i32) (result i32)
        (local $c i32) (local $depth i32) (local $in_string i32)
      (loop $each
        (if (i32.ge_u (local.get $at) (local.get $end)) (then (return (local.get $end))))
        (local.set $c (i32.load8_u (local.get $at)))
        (if (local.get $in_string)
          (then ;; A backslash hides the next byte.
            (local.set $at (i32.add (local.get $at) (i32.eq (local.get $c) (i32.const 0x5c)))))
          (else ;; With bit 5 set, a bracket is a brace.
            (local.set $depth (i32.add (local.get $depth)
              (i32.sub (i32.eq (i32.or (local.get $c) (i32.const 0x20)) (i32.const 0x7b))
                       (i32.eq (i32.or (local.get $c) (i32.const 0x20)) (i32.const 0x7d)))))
            (if (i32.lt_s (local.get $depth) (i32.eq (local.get $c) (i32.const 0x2c)))
              (then (return (local.get $at))))))
        (local.set $in_string (i32.xor (local.get $in_string) (i32.eq (local.get $c) (i32.const 0x22))))
        (local.set $at (i32.add (local.get $at) (i32.const 1)))
        (br $each))
      (unreachable))

    (func $put_byte (param $c i32)
      (i32.store8 (global.get $out) (local.get $c))
      (global.set $out (i32.add (global.get $out) (i32.const 1))))

    (func $put (param $at i32) (param $bytes i32)
      (memory.copy (global.get $out) (local.get $at) (local.get $bytes))
      (global.set $out (i32.add (global.get $out) (local.get $bytes))))

    (func $put_range (param $at i32) (param $end i32)
      (call $put (local.get $at) (i32.sub (local.get $end) (local.get $at))))

    (func $put_text (param $text i32) ;; The text follows its byte of length.
      (call $put_range (call $next (local.get $text)) (call $past_text (local.get $text))))

    ;; For the inside of a JSON string: a quote or a backslash becomes an apostrophe, and white space
    ;; is left out.
    (func $put_quoted (param $at i32) (param $end i32)
      (loop $each
        (if (i32.ge_u (local.get $at) (local.get $end)) (then (return)))
        (if (i32.eqz (call $is_space (local.get $at)))
          (then (call $put_byte (select (i32.const 0x27) (i32.load8_u (local.get $at))
            (i32.or (call $is (local.get $at) (i32.const 0x22)) (call $is (local.get $at) (i32.const 0x5c)))))))
        (local.set $at (call $next (local.get $at)))
        (br $each)))

    ;; Puts $message as a JSON string. Its % becomes the rest of the string that its rule fitted.
    (func $put_message (param $message i32) (param $body_end i32) (local $end i32)
      (local.set $end (call $past_text (local.get $message)))
      (call $put_byte (i32.const 0x22))
      (loop $each
        (local.set $message (call $next (local.get $message)))
        (if (i32.eq (local.get $message) (local.get $end)) (then (return (call $put_byte (i32.const 0x22)))))
        (if (call $is (local.get $message) (i32.const 0x25))
          (then (call $put_quoted (global.get $fitted)
                                  (call $find (i32.const 0x22) (global.get $fitted) (local.get $body_end))))
          (else (call $put (local.get $message) (i32.const 1))))
        (br $each)))

    ;; Puts the body, whose fields start at $at, with the marker as the first item of its input:
    ;;   "input":"Hi"   becomes   "input":[{the marker},{"role":"user","content":"Hi"}]
    ;; A body with no input, or with an empty list, stays as it is for SMG to refuse.
    (func $put_marked (param $body i32) (param $at i32) (param $end i32) (local $field i32) (local $is_text i32)
      (loop $each
        (local.set $field (call $find (i32.const 0x22) (local.get $at) (local.get $end)))
        (if (i32.eq (local.get $field) (local.get $end))
          (then (return (call $put_range (local.get $body) (local.get $end)))))
        (local.set $at (call $find_field_end (local.get $field) (local.get $end)))
        (local.set $is_text (call $fits (local.get $field) (i32.const 272)))
        (br_if $each (i32.eqz (i32.or (local.get $is_text) (call $fits (local.get $field) (i32.const 256))))))
      (call $put_range (local.get $body) (local.get $field))
      (call $put_text (i32.const 336))
      (if (local.get $is_text) (then (call $put_text (i32.const 288))))
      (call $put_range (global.get $fitted) (local.get $at))
      (if (local.get $is_text) (then (call $put_text (i32.const 320))))
      (call $put_range (local.get $at) (local.get $end)))

    ;; Blanks all but the last nine digits of the number from $at to $end.
    (func $shorten_seed (param $at i32) (param $end i32) (local $digit i32)
      (loop $spaces
        (local.set $end (i32.sub (local.get $end) (i32.const 1)))
        (br_if $spaces (call $is_space (local.get $end))))
      (local.set $digit (i32.sub (local.get $end) (i32.const 8)))
      (if (i32.le_u (local.get $digit) (local.get $at)) (then (return)))
      (loop $zeros ;; JSON allows no zero in front.
        (if (i32.and (call $is (local.get $digit) (i32.const 0x30)) (i32.lt_u (local.get $digit) (local.get $end)))
          (then (local.set $digit (call $next (local.get $digit))) (br $zeros))))
      (memory.fill (local.get $at) (i32.const 0x20) (i32.sub (local.get $digit) (local.get $at))))

    ;; Applies a table to the fields of an object, or of each object in a list, up to the first
    ;; refusal. Either way the next quote starts a field. It puts the fields that are to be carried.
    (func $check_fields (param $at i32) (param $end i32) (param $table i32)
        (local $field i32) (local $rule i32) (local $verdict i32)
      (loop $each
        (if (global.get $refusal) (then (return)))
        (local.set $field (call $find (i32.const 0x22) (local.get $at) (local.get $end)))
        (if (i32.eq (local.get $field) (local.get $end)) (then (return)))
        (local.set $at (call $find_field_end (local.get $field) (local.get $end)))
        (br_if $each (call $fits ;; A null, after the key.
          (call $next (call $find (i32.const 0x22) (call $next (local.get $field)) (local.get $at))) (i32.const 176)))
        (local.set $rule (local.get $table))
        (loop $rules
          (local.set $verdict (call $find_verdict (local.get $field) (local.get $rule)))
          (if (call $is (local.get $verdict) (i32.const 6)) ;; Needs a choice. A later rule applies too.
            (then (global.set $needs_choice (call $next (local.get $verdict)))
                  (local.set $rule (call $past_text (global.get $needs_choice)))
                  (br $rules))))
        (block $continues (block $makes_choice (block $shorten (block $carry (block $descend (block $refuse
          (br_table $each $refuse $descend $carry $shorten $makes_choice $each $continues
                    (i32.load8_u (local.get $verdict))))
        ;; Refuse.
        (global.set $refusal (call $next (local.get $verdict)))
        (br $each))
        ;; Descend.
        (call $check_fields (global.get $fitted) (local.get $at) (i32.load offset=2 (local.get $verdict)))
        (br $each))
        ;; Carry, after a brace or a comma.
        (call $put_byte (select (i32.const 0x2c) (i32.const 0x7b) (global.get $carries)))
        (call $put_quoted (local.get $field) (local.get $at))
        (global.set $carries (i32.const 1))
        (br $each))
        ;; Shorten a seed.
        (call $shorten_seed (global.get $fitted) (local.get $at))
        (br $each))
        ;; Makes a choice.
        (global.set $makes_choice (i32.const 1))
        (br $each))
        ;; Continues a chain of responses.
        (global.set $continues (i32.const 1))
        (br $each)))

    (func $replace_body (param $at i32) (param $end i32)
      (i32.store8 (i32.const 32) (i32.const 1))
      (i32.store (i32.const 36) (local.get $at))
      (i32.store (i32.const 40) (i32.sub (local.get $end) (local.get $at))))

    ;; A middleware's own refusal cannot have a message. So a refused body becomes a JSON string,
    ;; which SMG refuses with a 400 that quotes it.
    ;; Carried fields go into a new first field, after SMG's own id of the request:
    ;;   {"min_tokens": 2}   becomes   {"rid":"ID{'min_tokens':2}","min_tokens": 2}
    (func $check_body (param $body i32) (param $bytes i32) (param $table i32) (param $id i32) (param $id_bytes i32)
        (local $end i32) (local $first i32) (local $new_body i32)
      (local.set $end (i32.add (local.get $body) (local.get $bytes)))
      (local.set $first (call $next (call $find (i32.const 0x7b) (local.get $body) (local.get $end))))
      (if (i32.ge_u (local.get $first) (local.get $end)) (then (return)))

      (global.set $out (local.tee $new_body (call $allocate
        (i32.add (i32.shl (local.get $bytes) (i32.const 1)) (i32.add (local.get $id_bytes) (i32.const 260))))))
      (call $put (i32.const 192) (i32.const 8))
      (call $put_quoted (local.get $id) (i32.add (local.get $id) (local.get $id_bytes)))
      (call $check_fields (local.get $first) (local.get $end) (local.get $table))
      (if (i32.eqz (i32.or (global.get $refusal) (global.get $makes_choice)))
        (then (global.set $refusal (global.get $needs_choice))))

      (if (global.get $refusal)
        (then (global.set $out (local.get $new_body))
              (call $put_message (global.get $refusal) (local.get $end))
              (return (call $replace_body (local.get $new_body) (global.get $out)))))
      (if (global.get $carries)
        (then (call $put (i32.const 208) (i32.const 3))
              (call $put_range (local.get $first) (local.get $end))
              (return (call $replace_body (local.get $new_body) (global.get $out)))))
      (if (global.get $continues) ;; Only in Responses, which carries no field.
        (then (global.set $out (local.get $new_body))
              (call $put_marked (local.get $body) (local.get $first) (local.get $end))
              (return (call $replace_body (local.get $new_body) (global.get $out)))))
      (call $replace_body (local.get $body) (local.get $end))) ;; Its seed may be shorter.

    ;; The first header called $name, or else the zeros at 48, which read as one with an empty value.
    ;; A header is four numbers: the address and the length of its name, and those of its value.
    (func $find_header (param $name i32) (param $header i32) (param $count i32) (result i32)
      (loop $each
        (if (i32.eqz (local.get $count)) (then (return (i32.const 48))))
        (if (i32.and (call $is (local.get $name) (i32.load offset=4 (local.get $header)))
                     (call $fits (i32.load (local.get $header)) (local.get $name)))
          (then (return (local.get $header))))
        (local.set $header (i32.add (local.get $header) (i32.const 16)))
        (local.set $count (i32.sub (local.get $count) (i32.const 1)))
        (br $each))
      (unreachable))

    ;; Sets Authorization to the client's own, or else to its x-api-key as a bearer token, followed
    ;; by the suffix. A gateway that needs no key reads no header, so its token is the suffix alone.
    (func $set_key (param $headers i32) (param $count i32)
        (local $header i32) (local $is_bare i32) (local $value i32)
      (local.set $count (i32.mul (local.get $count) (global.get $needs_key)))
      (local.set $header (call $find_header (i32.const 128) (local.get $headers) (local.get $count)))
      (if (local.tee $is_bare (i32.eqz (i32.load offset=12 (local.get $header))))
        (then (local.set $header (call $find_header (i32.const 144) (local.get $headers) (local.get $count)))))
      (global.set $out (local.tee $value
        (call $allocate (i32.add (i32.load offset=12 (local.get $header)) (i32.const 48)))))
      (if (local.get $is_bare) (then (call $put (i32.const 160) (i32.const 7))))
      (call $put (i32.load offset=8 (local.get $header)) (i32.load offset=12 (local.get $header)))
      (call $put (i32.const 224) (i32.const 32))
      (i32.store (i32.const 72) (local.get $value))
      (i32.store (i32.const 76) (i32.sub (global.get $out) (local.get $value))))

    (func (export "on-request")
        (param i32 i32) (param $path i32) (param i32) (param i32 i32)
        (param $headers i32) (param $header_count i32) (param $body i32) (param $bytes i32)
        (param $id i32) (param $id_bytes i32) (param i64) (result i32) (local $verdict i32)
      (local.set $verdict (call $find_verdict (local.get $path) (global.get $paths)))
      (if (call $is (local.get $verdict) (i32.const 1)) (then (return (i32.const 96)))) ;; An unknown path.
      (call $set_key (local.get $headers) (local.get $header_count))
      (call $check_body (local.get $body) (local.get $bytes) (i32.load offset=2 (local.get $verdict))
                        (local.get $id) (local.get $id_bytes))
      (i32.const 0))

    ;; SMG asks for this export, but never calls it. The zeros at 48 are the action `continue`.
    (func (export "on-response") (param i32 i32 i32 i32 i32) (result i32) (i32.const 48)))

  ;; SMG's interface, smg:gateway.
  (type $header' (record (field "name" string) (field "value" string)))
  (export $header "header" (type $header'))
  (type $request' (record (field "method" string) (field "path" string) (field "query" string)
    (field "headers" (list $header)) (field "body" (list u8)) (field "request-id" string)
    (field "now-epoch-ms" u64)))
  (export $request "request" (type $request'))
  (type $response' (record (field "status" u16) (field "headers" (list $header)) (field "body" (list u8))))
  (export $response "response" (type $response'))
  (type $modify' (record (field "status" (option u16)) (field "headers-set" (list $header))
    (field "headers-add" (list $header)) (field "headers-remove" (list string))
    (field "body-replace" (option (list u8)))))
  (export $modify "modify-action" (type $modify'))
  (type $action' (variant (case "continue") (case "reject" u16) (case "modify" $modify)))
  (export $action "action" (type $action'))

  (core instance $core (instantiate $code))
  (alias core export $core "memory" (core memory $memory))
  (alias core export $core "allocate" (core func $allocate))
  (func $on-request (param "req" $request) (result $action)
    (canon lift (core func $core "on-request") (memory $memory) (realloc $allocate)))
  (func $on-response (param "resp" $response) (result $action)
    (canon lift (core func $core "on-response") (memory $memory) (realloc $allocate)))
  (instance $requests (export "on-request" (func $on-request)))
  (instance $responses (export "on-response" (func $on-response)))
  (export "smg:gateway/middleware-on-request" (instance $requests))
  (export "smg:gateway/middleware-on-response" (instance $responses)))
